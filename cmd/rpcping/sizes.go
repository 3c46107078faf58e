package main

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/internal/pingprog"
)

const (
	firstSweepSize = 64
	maxSizes       = 10_000
)

// sizeFlag collects each --size.
type sizeFlag []sizeRange

// sizeRange is FIRST..LAST, or only a size, which is its last.
type sizeRange struct {
	first, last cli.Size
	isRange     bool
}

func (*sizeFlag) Type() string   { return "size" }
func (*sizeFlag) String() string { return "" }

// oneNumber is a list that may have been meant as a number with a decimal comma, or with
// commas between its thousands.
var oneNumber = regexp.MustCompile(`^\s*(\d{1,3}(,\d{3})+\s*[a-zA-Z]*|\d{1,2},\d{1,2}\s*[kKmM][a-zA-Z]*)\s*$`)

func (f *sizeFlag) Set(text string) error {
	if oneNumber.MatchString(text) {
		return errors.New("that may be one size or several: write a size such as 4096 or 1.5M, or repeat --size")
	}
	for part := range strings.SplitSeq(text, ",") {
		if err := f.add(part); err != nil {
			return err
		}
	}
	return nil
}

func (f *sizeFlag) add(text string) error {
	first, last, isRange := strings.Cut(text, "..")
	if !isRange {
		last = first
	}
	r := sizeRange{isRange: isRange}
	if r.first.Set(first) != nil || r.last.Set(last) != nil || r.first > r.last {
		return errors.New("write a size such as 4096, 4k or 1.5MiB, or a rising range such as 4088..4104")
	}
	if r.last > pingprog.MaxSize {
		return fmt.Errorf("the most is %v", cli.Size(pingprog.MaxSize))
	}
	*f = append(*f, r)
	return nil
}

// expand returns the sizes in rising order. A range has every size or, in a sweep, each double.
func (f sizeFlag) expand(sweep bool) (sizes []int, err error) {
	for _, r := range f {
		size := r.first
		if !r.isRange {
			if size = r.last; sweep {
				size = firstSweepSize
			}
		}
		for ; size < r.last; size++ {
			if sizes = append(sizes, int(size)); len(sizes) >= maxSizes {
				return nil, cli.Usagef("--size names over %d sizes; add --sweep to double through a range", maxSizes)
			}
			if sweep {
				size = max(2*size-1, 0)
			}
		}
		sizes = append(sizes, int(r.last))
	}
	slices.Sort(sizes)
	return slices.Compact(sizes), nil
}
