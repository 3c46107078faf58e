package sim

import (
	"bytes"
	"encoding/binary"
	"sync/atomic"
	"unsafe"
)

// registerPage is one 4 KiB user access region, as a process has mapped it.
type registerPage struct {
	uar    *uar
	bytes  []byte
	halves [(uarSize - uarBlueFlame) / blueFlameHalf]struct {
		// clean says that the half held only zeroes before the present write.
		clean bool
		// last says that the register's previous write went to this half.
		last bool
		qp   *qp // a guess at who rings next
	}
}

// DoorbellHook implements [sys.Kernel].
func (k *Kernel) DoorbellHook() func(register unsafe.Pointer) { return k.ring }

func (k *Kernel) ring(register unsafe.Pointer) {
	offset := int(uintptr(register) % uarSize)
	if offset == uarArm {
		k.gap(BeforeArm)
		k.ringLocked(register, offset)
		k.gap(AfterArm)
	} else if !k.paused.Load() {
		k.ringLocked(register, offset)
	}
}

func (k *Kernel) ringLocked(register unsafe.Pointer, offset int) {
	k.mu.Lock()
	defer k.mu.Unlock()
	page := k.lastPage
	if base := uintptr(register) - uintptr(offset); page == nil || spanOf(page.bytes).start != base {
		if page = k.registers[base]; page == nil {
			return // detached, so the store went to ordinary memory
		}
		k.lastPage = page
	}
	switch {
	case page.uar.ctx.gone:
	case offset == uarArm:
		k.ringArm(page)
	case offset >= uarBlueFlame && offset%blueFlameHalf == 0:
		k.ringSend(page, offset)
	default:
		k.violate(BadDoorbell, 0, "there is no register at offset %#x", offset)
	}
}

// takeDoorbell reads a register and clears it. A card sees every store, but
// here two goroutines may both store before either calls the hook. The second
// call then finds zeroes, and looks at the records to learn what it missed.
func (p *registerPage) takeDoorbell(offset int) (doorbell [8]byte, ok bool) {
	value := atomic.SwapUint64((*uint64)(unsafe.Pointer(&p.bytes[offset])), 0)
	binary.NativeEndian.PutUint64(doorbell[:], value)
	return doorbell, value != 0
}

func (k *Kernel) ringArm(page *registerPage) {
	// A waiter may have posted receives to a failed queue pair, which rings nothing.
	defer k.serveWatched()
	doorbell, ok := page.takeDoorbell(uarArm)
	if !ok {
		for _, c := range k.cqs {
			if c.uar == page.uar {
				c.arm(loadWord(c.record.bytes, recordArm))
			}
		}
		return
	}
	word, c := be.Uint32(doorbell[:]), k.cqs[be.Uint32(doorbell[4:])]
	switch {
	case c == nil: // destroyed meanwhile
	case c.uar != page.uar:
		k.violate(BadDoorbell, 0, "CQ %#x was armed through a UAR that is not its own", c.num)
	case word != loadWord(c.record.bytes, recordArm):
		k.violate(BadDoorbell, 0, "CQ %#x was armed with %#x, which is not in its record", c.num, word)
	case !c.arm(word) && c.channel != nil && c.completions.unread == 0 && !c.channel.closed:
		k.violate(StaleArm, 0, "CQ %#x was armed with %#x after %d events", c.num, word, c.sequence)
	}
}

func (k *Kernel) ringSend(page *registerPage, offset int) {
	doorbell, ok := page.takeDoorbell(offset)
	if !ok {
		k.serve(k.ordered)
		return
	}
	half, number := &page.halves[(offset-uarBlueFlame)/blueFlameHalf], be.Uint32(doorbell[ctrlQPNumber:])>>8
	q := half.qp
	if q == nil || q.num != number || q.destroyed {
		q = k.qps[number]
		half.qp = q
	}
	if q == nil || q.state == stateReset || q.sq.blocks == 0 {
		half.clean = false
		return // destroyed or reset meanwhile
	}
	k.readSendRecord(q)
	if problem := k.checkDoorbell(q, page, offset, doorbell); problem != "" {
		k.violate(BadDoorbell, q.num, "% x: %s", doorbell, problem)
	}
	for k.advance(q) {
	}
	if k.unsettled {
		k.serveWatched()
	}
}

// checkDoorbell compares a register write with the ring, and leaves the register clean.
func (k *Kernel) checkDoorbell(q *qp, page *registerPage, offset int, doorbell [8]byte) (problem string) {
	n := (offset - uarBlueFlame) / blueFlameHalf
	half, other := &page.halves[n], &page.halves[n^1]
	index := be.Uint16(doorbell[ctrlIndex:])
	entry := q.sq.entry(index, k.request.unwrapped[:])
	copied := page.bytes[offset+len(doorbell) : offset+blueFlameHalf]
	blueFlame := [16]byte(copied) != [16]byte{}

	switch {
	case q.uar != page.uar:
		problem = "this is not the queue pair's UAR"
	case [8]byte(entry) != doorbell:
		problem = "the ring has no such entry"
	case index+entryBlocks(len(entry)) != q.sq.published:
		problem = "the record does not end with this entry"
	case !blueFlame || !half.clean:
	case len(entry) > blueFlameHalf || !bytes.Equal(copied[:len(entry)-len(doorbell)], entry[len(doorbell):]):
		problem = "the BlueFlame copy differs from the ring"
	case half.last:
		problem = "the BlueFlame halves do not alternate"
	}
	if blueFlame || !half.clean {
		clear(copied)
	}
	half.clean, half.last, other.last = true, true, false
	return problem
}
