package card

import (
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
)

// kind is a type of object that the firmware numbers itself.
type kind uint8

const (
	kindUAR kind = iota
	kindEQ
	kindCounter
	kindDomain
	kindXRCDomain
	kindXRCQueue
	kindTransport
	kindRQ
	kindRQT
	kindTIR
	kindTIS
	kindFlowTable
	kindFlowGroup
	kinds
)

const (
	logMaxEQs   = 6
	maxCounters = 255
)

// numberRange returns the first number of a kind, and how many there are.
func (k kind) numberRange() (first, count uint32) {
	switch k {
	case kindUAR:
		return firstUAR, barSize/pageSize - firstUAR
	case kindEQ:
		return 1, 1 << logMaxEQs
	case kindCounter:
		return 1, maxCounters
	}
	return 1, connectx.MaxDomains
}

// numberSet is the numbers of one kind, counted from its first.
type numberSet struct {
	used []bool
	free []uint32
}

func (f *firmware) newNumber(k kind) (uint32, error) {
	s := &f.numbers[k]
	first, count := k.numberRange()
	if len(s.free) == 0 {
		if len(s.used) == int(count) {
			return 0, connectx.LimitExceeded
		}
		s.free, s.used = append(s.free, uint32(len(s.used))), append(s.used, false)
	}
	n := s.free[len(s.free)-1]
	s.free, s.used[n] = s.free[:len(s.free)-1], true
	return first + n, nil
}

func (f *firmware) checkNumber(k kind, number uint32) error {
	first, _ := k.numberRange()
	if used := f.numbers[k].used; number-first >= uint32(len(used)) || !used[number-first] {
		return connectx.BadResource
	}
	return nil
}

func (f *firmware) freeNumber(k kind, number uint32) error {
	if err := f.checkNumber(k, number); err != nil {
		return err
	}
	first, _ := k.numberRange()
	s := &f.numbers[k]
	s.used[number-first], s.free = false, append(s.free, number-first)
	return nil
}

func allocate(k kind) command {
	return sized(func(f *firmware, _ header, out answer) error {
		number, err := f.newNumber(k)
		out.setNumber(number)
		return err
	})
}

func exists[In ifc.Layout](k kind, number func(In) uint32) command {
	return sized(func(f *firmware, in In, _ answer) error { return f.checkNumber(k, number(in)) })
}

func release[In ifc.Layout](k kind, number func(In) uint32) command {
	return sized(func(f *firmware, in In, _ answer) error { return f.freeNumber(k, number(in)) })
}
