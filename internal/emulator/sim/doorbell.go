package sim

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/extent"
	"github.com/verbena-rdma/verbena/internal/sys"
)

// registerPage is one user access region, as a process has mapped it. It is
// ordinary memory, from which the hook passes each store on to the adapter.
type registerPage struct {
	ctx   *context
	uar   *connectx.UAR // nil in the page of the clock's counter
	bytes []byte
	// dirty says that a half of a register may hold more than the present write.
	dirty [connectx.UARSize / connectx.BlueFlameHalf]bool
}

// DoorbellHook implements [sys.Kernel].
func (k *Kernel) DoorbellHook() sys.DoorbellHook { return k.ring }

func (k *Kernel) ring(register unsafe.Pointer, queue uint32) {
	offset := int(uintptr(register) % connectx.UARSize)
	if offset == connectx.UARArm {
		k.gap(BeforeArm)
		k.ringLocked(register, offset, queue)
		k.gap(AfterArm)
	} else if offset == 0 || !k.fabric.Paused() {
		k.ringLocked(register, offset, queue)
	}
}

func (k *Kernel) ringLocked(register unsafe.Pointer, offset int, queue uint32) {
	k.mu.Lock()
	defer k.mu.Unlock()
	page := k.lastPage
	if base := uintptr(register) - uintptr(offset); page == nil || extent.Of(page.bytes).Start != base {
		if page = k.registers[base]; page == nil {
			return // detached, so the store went to ordinary memory
		}
		k.lastPage = page
	}
	if page.uar == nil {
		page.tick()
	} else if !page.ctx.gone {
		page.pass(offset, queue)
	}
}

// pass reads a register and clears it. A card sees every store, but here two
// goroutines may both store before either calls the hook. A call that does not find
// its own doorbell has the adapter look at its queue's record.
func (p *registerPage) pass(offset int, queue uint32) {
	var doorbell [8]byte
	value := atomic.SwapUint64((*uint64)(unsafe.Pointer(&p.bytes[offset])), 0)
	binary.NativeEndian.PutUint64(doorbell[:], value)
	if connectx.DoorbellQueue(offset, doorbell[:]) != queue {
		defer p.uar.Rescan(offset, queue)
	}
	if value == 0 {
		return
	}
	p.uar.Store(offset, doorbell[:])
	if offset < connectx.UARBlueFlame || offset%connectx.BlueFlameHalf != 0 {
		return
	}
	dirty, rest := &p.dirty[offset/connectx.BlueFlameHalf], p.bytes[offset+len(doorbell):offset+connectx.BlueFlameHalf]
	burst := [16]byte(rest) != [16]byte{}
	if burst && !*dirty {
		p.uar.Store(offset+len(doorbell), rest)
	}
	if burst || *dirty {
		clear(rest)
	}
	*dirty = false
}

// Resume does the waiting work, and makes doorbells work at once again.
func (k *Kernel) Resume() {
	k.mu.Lock()
	for _, page := range k.registers {
		for i := range page.dirty {
			page.dirty[i] = true // nothing has cleaned the registers meanwhile
		}
	}
	k.mu.Unlock()
	k.Control.Resume()
}
