package rdmanet

import (
	"errors"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/transport/queues"
	"github.com/verbena-rdma/verbena/internal/transport/quota"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	firstHalf    = 32 << 10
	growthFactor = 4
	// A half that comes round again within fastLap grows. After slowLap it goes back to its
	// first size.
	fastLap = 10 * time.Millisecond
	slowLap = time.Second
)

// buffer is the memory of one direction. While one half is emptied, the other is filled.
type buffer struct {
	halves [2]half
	first  *uverbs.MR // has the halves as they begin

	domain    *frwr.Domain
	access    uverbs.Access
	largest   int
	account   *quota.Account // a listener's, or nil
	refusedAt time.Time
	err       error // of closing what had grown
}

type half struct {
	memory []byte
	mr     *uverbs.MR
	grown  *frwr.Spare
	charge quota.Charge
	usedAt time.Time
}

// open also registers extra bytes, and returns them.
func (b *buffer) open(extra int) (_ []byte, err error) {
	memory := make([]byte, 2*firstHalf+extra)
	if b.first, err = b.domain.PD().Register(memory, b.access|b.domain.Ordering()); err != nil {
		return nil, err
	}
	b.shrink(0)
	b.shrink(1)
	return memory[2*firstHalf:], nil
}

// renew comes before each use of a half, when neither the device nor the peer has it.
func (b *buffer) renew(i int) *half {
	h, now := &b.halves[i], time.Now()
	switch lap := now.Sub(h.usedAt); {
	case lap > slowLap:
		b.shrink(i)
	case lap < fastLap && len(h.memory) < b.largest && now.Sub(b.refusedAt) > slowLap:
		if !b.grow(i) {
			b.refusedAt = now
		}
		now = time.Now() // registering is no part of the next lap
	}
	h.usedAt = now
	return h
}

func (b *buffer) grow(i int) bool {
	h := &b.halves[i]
	size := min(growthFactor*len(h.memory), b.largest)
	var charge quota.Charge
	if b.account != nil && !b.account.TryNow(&charge, int64(size)) {
		return false
	}
	grown := b.domain.TryAllocate(size, b.access)
	if grown == nil {
		b.refund(&charge)
		return false
	}
	b.shrink(i)
	h.memory, h.mr, h.grown, h.charge = grown.Bytes(), grown.MR, grown, charge
	return true
}

func (b *buffer) shrink(i int) {
	b.release(i)
	b.halves[i].memory, b.halves[i].mr = b.first.Bytes()[i*firstHalf:][:firstHalf], b.first
}

// release unpins what a half has grown to. Its bytes can still be read.
func (b *buffer) release(i int) {
	if h := &b.halves[i]; h.grown != nil {
		b.err = errors.Join(b.err, queues.CloseTwice(h.grown))
		b.refund(&h.charge)
		h.grown = nil
	}
}

func (b *buffer) refund(charge *quota.Charge) {
	if b.account != nil {
		b.account.Release(charge)
	}
}

func (b *buffer) close() error {
	if b.first == nil {
		return nil
	}
	b.release(0)
	b.release(1)
	return errors.Join(b.err, queues.CloseTwice(b.first))
}
