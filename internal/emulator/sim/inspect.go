package sim

import (
	"fmt"
	"reflect"
	"strings"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/extent"
)

// Usage counts what the process has open.
type Usage struct {
	Files, DeviceMappings, Contexts, UARs int
	PDs, MRs, MWs, AHs, CQs, QPs, SRQs    int
	CMIDs                                 int
	PinnedBytes                           int64
}

// String lists the counts that are not zero.
func (u Usage) String() string {
	var parts []string
	for field, value := range reflect.ValueOf(u).Fields() {
		if !value.IsZero() {
			parts = append(parts, fmt.Sprintf("%s %d", field.Name, value.Int()))
		}
	}
	return "{" + strings.Join(parts, ", ") + "}"
}

// Usage returns what is open now, on all devices.
func (k *Kernel) Usage() Usage {
	k.mu.Lock()
	defer k.mu.Unlock()
	u := Usage{Files: len(k.files), CMIDs: len(k.cm.ids), PinnedBytes: k.memory.pinned}
	for _, m := range k.memory.mappings {
		if m.device != nil {
			u.DeviceMappings++
		}
	}
	for _, d := range k.devices {
		u.addObjects(d)
	}
	return u
}

func (u *Usage) addObjects(d *device) {
	counts := map[uint16]*int{
		abi.MLX5_IB_OBJECT_UAR: &u.UARs, abi.UVERBS_OBJECT_PD: &u.PDs, abi.UVERBS_OBJECT_MR: &u.MRs,
		abi.UVERBS_OBJECT_MW: &u.MWs, abi.UVERBS_OBJECT_AH: &u.AHs, abi.UVERBS_OBJECT_CQ: &u.CQs,
		abi.UVERBS_OBJECT_QP: &u.QPs, abi.UVERBS_OBJECT_SRQ: &u.SRQs,
	}
	for _, ctx := range d.contexts {
		if ctx.created {
			u.Contexts++
		}
		for _, h := range ctx.handles {
			if h.object != nil {
				*counts[h.kind]++
			}
		}
	}
}

// QueuesByVector counts the completion queues that each interrupt serves.
func (k *Kernel) QueuesByVector() map[uint32]int {
	k.mu.Lock()
	defer k.mu.Unlock()
	counts := map[uint32]int{}
	for _, d := range k.devices {
		for _, ctx := range d.contexts {
			for _, h := range ctx.handles {
				if queue, ok := h.object.(*cq); ok {
					counts[queue.vector]++
				}
			}
		}
	}
	return counts
}

// Exposure is memory that a peer can reach.
type Exposure struct {
	Key uint32
	// Memory is the very bytes, and Address is how a peer names the first.
	Memory              []byte
	Address             uint64
	Read, Write, Atomic bool
	// QP is the only queue pair through which a window works. It is zero for a region.
	QP uint32
}

// Exposures returns every key that gives a peer some right.
func (k *Kernel) Exposures() (all []Exposure) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, d := range k.devices {
		for key := range d.adapter.Keys() {
			// A region is contiguous here, and a window lies in one region.
			for _, memory := range key.Exposed() {
				c := key.Context()
				e := Exposure{key.Name(), memory, c.Start, c.Rights&connectx.RemoteRead != 0, c.Rights&connectx.RemoteWrite != 0, c.Rights&connectx.RemoteAtomic != 0, 0}
				if c.QP != connectx.AnyQP {
					e.QP = c.QP
				}
				all = append(all, e)
			}
		}
	}
	return all
}

// Key tells whether a remote key is live, and what it reaches.
func (k *Kernel) Key(key uint32) (Exposure, bool) {
	for _, e := range k.Exposures() {
		if e.Key == key {
			return e, true
		}
	}
	return Exposure{}, false
}

// Exposed tells whether any live key reaches any byte of a buffer.
func (k *Kernel) Exposed(buffer []byte) bool {
	for _, e := range k.Exposures() {
		if len(buffer) > 0 && extent.Of(e.Memory).Overlaps(extent.Of(buffer)) {
			return true
		}
	}
	return false
}
