package cli

import (
	"errors"
	"math"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

// Size is a flag's number of bytes. As in dd, a bare k, M or G is a power of
// 1024, like KiB, MiB and GiB, while kB, MB and GB are powers of 1000.
type Size int

// Set implements pflag.Value.
func (s *Size) Set(text string) error {
	text = strings.ToLower(strings.TrimSpace(text))
	if strings.TrimRight(text, "kmgt") != text {
		text += "ib"
	}
	// A comma is a decimal point to some, and separates thousands to others.
	bytes, err := humanize.ParseBytes(text)
	if err != nil || bytes > math.MaxInt || strings.Contains(text, ",") {
		return errors.New("write a size such as 4096, 4k or 1.5MiB")
	}
	*s = Size(bytes)
	return nil
}

// Type implements pflag.Value.
func (*Size) Type() string { return "size" }

// String writes the size exactly, in the largest unit that divides it.
func (s Size) String() string {
	if s == 0 {
		return "0"
	}
	for _, unit := range []string{"B", "KiB", "MiB"} {
		if s%1024 != 0 {
			return strconv.Itoa(int(s)) + " " + unit
		}
		s /= 1024
	}
	return strconv.Itoa(int(s)) + " GiB"
}
