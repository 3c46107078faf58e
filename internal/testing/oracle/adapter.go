package oracle

import (
	"bytes"
	"encoding/binary"
	"slices"

	"github.com/verbena-rdma/verbena/internal/testing/fakemlx5"
	"github.com/verbena-rdma/verbena/uverbs"
)

// This file plays the adapter: it reads what was posted, and completes it.

const (
	opFetchAdd, opUMR = 0x12, 0x25

	wqeOpcode, wqeSegments = 3, 7
	bindSegments           = 12
	firstRegister          = 0x800
	registerHalf, halves   = 256, 4
	srqNext                = 2
)

// pair is the adapter's state for a queue pair.
type pair struct {
	*fakemlx5.QP
	slot int
	spec QPSpec
	// fetched counts send blocks, and received counts receives.
	fetched, received uint16
	sending           []sendEntry
}

type sendEntry struct {
	counter uint16
	opcode  uint8
}

// unread lists the bytes of a request that the adapter ignores, as offsets and
// lengths. libmlx5 leaves old data in them.
func unread(opcode uint8, segments int) [][2]int {
	switch {
	case opcode == opFetchAdd:
		return [][2]int{{40, 8}}
	case opcode == opUMR && segments == bindSegments:
		return [][2]int{{65, 1}, {67, 1}, {72, 8}, {96, 32}}
	case opcode == opUMR:
		return [][2]int{{65, 3}, {72, 56}}
	}
	return nil
}

// fetchSends reads up to the doorbell record, and wipes what it would ignore.
func (w *Walk) fetchSends(p *pair) {
	// A library that is wrong may never lead to the record.
	for limit := len(p.SendRing) / fakemlx5.BlockSize; limit > 0 && p.fetched != uint16(p.Record.Word(1)); limit-- {
		start := int(p.fetched) * fakemlx5.BlockSize % len(p.SendRing)
		control := p.SendRing[start:][:8]
		opcode, segments := control[wqeOpcode], int(control[wqeSegments])
		for _, gap := range unread(opcode, segments) {
			clear(p.SendRing[(start+gap[0])%len(p.SendRing):][:gap[1]])
			for half := range halves {
				if register := p.UAR[firstRegister+half*registerHalf:]; bytes.HasPrefix(register, control) {
					clear(register[gap[0]:][:gap[1]])
				}
			}
		}
		if start+segments*fakemlx5.SegmentSize > len(p.SendRing) {
			w.Seen[Case{What: Straddled, Type: p.spec.Type}]++
		}
		p.sending = append(p.sending, sendEntry{p.fetched, opcode})
		p.fetched += uint16((segments*fakemlx5.SegmentSize + fakemlx5.BlockSize - 1) / fakemlx5.BlockSize)
	}
}

var syndromes = []uint8{0x01, 0x02, 0x04, 0x05, 0x06, 0x10, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x22, 0x03, 0xff}

// randomEntry has noise in every field, and now and then is to be a failure.
func (w *Walk) randomEntry() (entry fakemlx5.Entry, failed bool) {
	w.fill(entry[:])
	if rule := &fakemlx5.ClockRule; w.scenario.Shape.Extras {
		entry[fakemlx5.EntryApplication] = 0 // 1 would be tag matching, to the poll that gives times
		// Within half a minute of the rule, beyond which libmlx5's arithmetic overflows.
		ticks := rule.Cycles + w.random.Uint64N(1<<33) - 1<<32
		binary.BigEndian.PutUint64(entry[fakemlx5.EntryTimestamp:], ticks&rule.Mask|w.random.Uint64()&^rule.Mask)
	}
	if w.random.UintN(8) != 0 {
		return entry, false
	}
	entry[fakemlx5.EntrySyndrome] = syndromes[w.random.IntN(len(syndromes))]
	entry[fakemlx5.EntryVendorError] &= 0x7f // 0x93 would be a fault of on-demand paging
	w.Seen[Case{What: Failed}]++
	return entry, true
}

// completeSend reports one of the first few requests, and with it those before.
func (w *Walk) completeSend(p *pair) {
	cq := w.kernel.CQs[p.spec.SendCQ]
	if len(p.sending) == 0 || cq.Room() <= 0 {
		return
	}
	index := w.random.IntN(min(len(p.sending), 4))
	done := p.sending[index]
	p.sending = p.sending[index+1:]
	entry, failed := w.randomEntry()
	if failed {
		cq.Produce(p.QP, fakemlx5.SendError, done.counter, &entry)
		return
	}
	entry[fakemlx5.EntryOpcode] = done.opcode
	cq.Produce(p.QP, fakemlx5.Sent, done.counter, &entry)
}

func (w *Walk) completeReceive(p *pair) {
	cq := w.kernel.CQs[p.spec.RecvCQ]
	if cq.Room() <= 0 {
		return
	}
	counter, ok := w.takeReceive(p)
	if !ok {
		return
	}
	kind := fakemlx5.RecvWriteImm + fakemlx5.Kind(w.random.UintN(4))
	entry, failed := w.randomEntry()
	if failed {
		kind = fakemlx5.RecvError
	}
	cq.Produce(p.QP, kind, counter, &entry)
}

func (w *Walk) takeReceive(p *pair) (counter uint16, ok bool) {
	if !p.spec.Shared {
		if counter = p.received; counter == uint16(p.Record.Word(0)) {
			return 0, false
		}
		p.received++
		return counter, true
	}
	s := &w.shared
	if len(s.posted) == 0 {
		return 0, false
	}
	// Up to three messages arrive at once.
	index := w.random.IntN(min(len(s.posted), 3))
	if index != 0 {
		w.Seen[Case{What: OutOfOrder}]++
	}
	counter = s.posted[index]
	s.posted = slices.Delete(s.posted, index, index+1)
	return counter, true
}

// sharedQueue is the adapter's state for the SRQ.
type sharedQueue struct {
	*fakemlx5.SRQ
	taken, next uint16
	posted      []uint16 // entries, in the order of the list
}

// followShared follows the SRQ's list up to its record, and returns the new entries' buffers.
func (w *Walk) followShared() (lists []byte) {
	const terminator = "\x00\x00\x00\x00\x00\x00\x01\x00"
	for s := &w.shared; s.taken != uint16(s.Record.Word(0)); s.taken++ {
		entry := s.Ring[int(s.next)*s.Stride:][:s.Stride]
		for segment := range slices.Chunk(entry[fakemlx5.SegmentSize:], fakemlx5.SegmentSize) {
			if lists = append(lists, segment...); bytes.HasPrefix(segment, []byte(terminator)) {
				break
			}
		}
		s.posted, w.SharedOrder = append(s.posted, s.next), append(w.SharedOrder, s.next)
		s.next = binary.BigEndian.Uint16(entry[srqNext:]) % (srqDepth + 1)
	}
	return lists
}

// margin is how far from its wrap a counter starts.
const margin = 300

// nearWraps runs plain requests until the counters are about to wrap.
func (w *Walk) nearWraps() {
	for _, p := range w.pairs {
		w.pumpSends(p, 1<<16-margin)
		w.pumpReceives(p, 1<<16-margin)
	}
	if w.scenario.WrapBits == 24 {
		first := w.pairs[0]
		w.pumpReceives(first, 1<<24-margin-int(w.kernel.CQs[first.spec.RecvCQ].Produced))
	}
	for _, p := range w.pairs {
		clear(p.UAR)
	}
}

func (w *Walk) pumpSends(p *pair, blocks int) {
	var done [1]uverbs.Completion
	for ; blocks > 0 && w.err == nil; blocks-- {
		requests := [1]uverbs.SendWR{{Op: uverbs.OpSend}}
		if p.spec.Type == uverbs.UD {
			requests[0].To = &uverbs.Destination{Path: 0}
		}
		_, err := w.library.PostSend(p.slot, requests[:])
		w.check(err)
		w.kernel.CQs[p.spec.SendCQ].Produce(p.QP, fakemlx5.SendError, p.fetched, &flushed)
		p.fetched++
		_, err = w.library.Poll(p.spec.SendCQ, done[:])
		w.check(err)
	}
}

var flushed = fakemlx5.Entry{fakemlx5.EntrySyndrome: 0x05}

func (w *Walk) pumpReceives(p *pair, count int) {
	slot, depth := p.slot, p.spec.RecvDepth
	if p.spec.Shared {
		slot, depth = SharedQueue, srqDepth
	}
	cq := w.kernel.CQs[p.spec.RecvCQ]
	requests, done := make([]uverbs.RecvWR, depth), make([]uverbs.Completion, depth)
	for ; count > 0 && w.err == nil; count -= depth {
		posted, err := w.library.PostRecv(slot, requests[:min(depth, count)])
		w.check(err)
		w.followShared()
		w.SharedOrder = w.SharedOrder[:0]
		for range posted {
			counter, _ := w.takeReceive(p)
			cq.Produce(p.QP, fakemlx5.Recv, counter, &flushed)
		}
		_, err = w.library.Poll(p.spec.RecvCQ, done)
		w.check(err)
	}
}
