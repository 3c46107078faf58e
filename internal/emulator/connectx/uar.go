package connectx

import "bytes"

// UAR is a user access region: 4 KiB of doorbell registers.
type UAR struct {
	adapter *Adapter
	strict  bool
	halves  [(UARSize - UARBlueFlame) / BlueFlameHalf]registerHalf
}

// registerHalf takes one send doorbell. The first eight bytes ring it. Any that
// follow are a BlueFlame copy of the entry, which is compared with the ring.
type registerHalf struct {
	qp      *QP // nil while no copy can follow
	entry   []byte
	written int
	// rungLast says that the register's latest doorbell came here, and repeated
	// that the one before did too.
	rungLast, repeated bool
	buffer             [BlueFlameHalf]byte
}

// NewUAR allocates a region. It needs no freeing.
func (a *Adapter) NewUAR() *UAR { return &UAR{adapter: a} }

// Store takes software's write to the region.
func (u *UAR) Store(offset int, data []byte) {
	switch {
	case len(data) == 0 || len(data)%doorbellSize != 0:
		u.violate(0, "a store of %d bytes at offset %#x", len(data), offset)
	case offset == UARArm:
		u.arm(be.Uint32(data), DoorbellQueue(offset, data))
	case offset < UARBlueFlame || offset >= UARSize:
		u.violate(0, "there is no register at offset %#x", offset)
	default:
		n, place := (offset-UARBlueFlame)/BlueFlameHalf, offset%BlueFlameHalf
		if place == 0 {
			u.ring(n, data[:doorbellSize])
			place, data = doorbellSize, data[doorbellSize:]
		}
		if len(data) > 0 {
			u.copy(&u.halves[n], place, data)
		}
	}
}

// DoorbellQueue returns the number of the queue that the store to a register names.
func DoorbellQueue(offset int, doorbell []byte) uint32 {
	if offset == UARArm {
		return be.Uint32(doorbell[4:]) & mask24
	}
	return be.Uint32(doorbell[ctrlQPNumber:]) >> 8
}

// Rescan stands in for a Store whose bytes were lost: it goes by the queue's record.
func (u *UAR) Rescan(offset int, queue uint32) {
	f := u.adapter.fabric
	if offset != UARArm {
		if q := f.qps[queue]; q != nil {
			f.serve(q)
		}
	} else if c := f.cqs[queue]; c != nil {
		c.arm(loadWord(c.spec.Record, recordArm))
		f.retries.serve()
	}
}

func (u *UAR) violate(qp uint32, format string, args ...any) {
	if u.strict {
		u.adapter.fabric.Violate(BadDoorbell, qp, format, args...)
	}
}

func (u *UAR) arm(word, number uint32) {
	f := u.adapter.fabric
	switch c := f.cqs[number]; {
	case c == nil: // destroyed meanwhile
	case c.spec.UAR != u:
		u.violate(0, "CQ %#x was armed through a UAR that is not its own", number)
	case c.spec.Strict && word != loadWord(c.spec.Record, recordArm):
		u.violate(0, "CQ %#x was armed with %#x, which is not in its record", number, word)
	case !c.arm(word) && c.spec.CaughtUp != nil && c.spec.CaughtUp():
		f.Violate(StaleArm, 0, "CQ %#x was armed with %#x after %d events", number, word, c.sequence)
	}
	// A waiter may have posted receives to a failed queue pair, which rings nothing.
	f.retries.serve()
}

func (u *UAR) ring(n int, doorbell []byte) {
	f, half := u.adapter.fabric, &u.halves[n]
	half.repeated, half.rungLast, u.halves[n^1].rungLast = half.rungLast, true, false
	q, number := half.qp, DoorbellQueue(UARBlueFlame, doorbell)
	if q == nil || q.num != number || q.destroyed {
		q = f.qps[number]
	}
	half.qp, half.written = nil, doorbellSize
	switch {
	case q == nil || q.context.State == StateReset || q.sq.blocks == 0:
		// It was destroyed or reset meanwhile, so the next owner may not know of this doorbell.
		half.rungLast = false
		return
	case q.uar != u:
		q.violate(BadDoorbell, "% x: this is not the queue pair's UAR", [doorbellSize]byte(doorbell))
		return
	}
	q.counts.Doorbells++
	q.readSendRecord()
	index := be.Uint16(doorbell[ctrlIndex:])
	entry := q.sq.fetch(index, &f.request.entry)
	switch {
	case !bytes.HasPrefix(entry, doorbell):
		q.violate(BadDoorbell, "% x: the ring has no such entry", [doorbellSize]byte(doorbell))
	case index+entryBlocks(len(entry)) != q.sq.published:
		q.violate(BadDoorbell, "% x: the record does not end with this entry", [doorbellSize]byte(doorbell))
	default:
		half.qp, half.entry = q, half.buffer[:copy(half.buffer[:], entry)]
	}
	for q.advance() {
	}
	f.retries.serveFailed()
}

// copy takes the part of a BlueFlame copy that starts at place.
func (u *UAR) copy(half *registerHalf, place int, data []byte) {
	q := half.qp
	if place != half.written {
		u.violate(0, "a BlueFlame store is out of order, at byte %d", place)
		half.qp = nil
		return
	}
	if half.written += len(data); q == nil || q.destroyed || place >= len(half.entry) {
		return
	}
	want := half.entry[place:min(half.written, len(half.entry))]
	switch {
	case half.entry[ctrlOpcode] == wqeNop && !q.strict:
		if place == doorbellSize && u.adapter.spec.WriteCombining {
			q.signalNop(half.entry, data[ctrlFlags-doorbellSize])
		}
	case entrySize(half.entry) > BlueFlameHalf || !bytes.HasPrefix(data, want):
		q.violate(BadDoorbell, "the BlueFlame copy differs from the ring")
		half.qp = nil
	case half.repeated:
		q.violate(BadDoorbell, "the BlueFlame halves do not alternate")
		half.qp = nil
	case half.written >= len(half.entry):
		q.counts.BlueFlameBursts++
		q.counts.SendEntryBytes -= min(q.counts.SendEntryBytes, uint64(entryBlocks(len(half.entry)))*blockSize)
	}
}

// signalNop passes the driver's test of write-combining, which asks for a
// completion only in the copy of a NOP.
func (q *QP) signalNop(entry []byte, copiedFlags uint8) {
	if copiedFlags&^entry[ctrlFlags]&flagSignal != 0 {
		q.sq.report(q, &completion{kind: cqeRequester, opcode: wqeNop, counter: be.Uint16(entry[ctrlIndex:])})
	}
}
