package connectx

import "slices"

// Memory is what an adapter reaches by DMA.
type Memory interface {
	// At returns the bytes at a bus address, or nil unless all of them exist.
	At(address uint64, length int) []byte
}

// AdapterSpec is the shape of an adapter, which has one port.
type AdapterSpec struct {
	Memory   Memory
	PageSize int // of its host
	MTU      int // of a datagram's payload
	// LID is zero on RoCE.
	LID uint16
	// WriteCombining lets the adapter see what only a BlueFlame copy says.
	WriteCombining bool
	// ECE is the options that its queue pairs can have, with their version. Zero is no ECE.
	ECE uint32
}

// Adapter is one ConnectX.
type Adapter struct {
	spec   AdapterSpec
	fabric *Fabric
	down   bool
	gids   []GID // by index
	keys   keyTable
	budget budget
	// recordLines counts the doorbell records in each cache line.
	recordLines map[uintptr]int
}

// GID is one of a port's addresses. The zero value is a free place in the table.
type GID struct {
	Address [16]byte
	MAC     [6]byte
	RoCEv2  bool
}

// AddAdapter joins an adapter to the fabric, with its link up.
func (f *Fabric) AddAdapter(spec AdapterSpec) *Adapter {
	a := &Adapter{spec: spec, fabric: f, recordLines: map[uintptr]int{}}
	a.keys = keyTable{memory: spec.Memory, budget: &a.budget}
	return a
}

func (a *Adapter) infiniBand() bool { return a.spec.LID != 0 }

// LinkUp tells whether packets leave and arrive.
func (a *Adapter) LinkUp() bool { return !a.down }

// SetLink takes the port down or up.
func (a *Adapter) SetLink(up bool) {
	a.down = !up
	a.fabric.retries.serve()
}

// SetGID fills or frees a place in the address table.
func (a *Adapter) SetGID(index int, gid GID) error {
	if index >= GIDTableSize {
		return BadParameter
	}
	a.gids = append(a.gids, make([]GID, max(0, index+1-len(a.gids)))...)
	a.gids[index] = gid
	return nil
}

func (a *Adapter) gid(index uint8) (gid GID, known bool) {
	if int(index) < len(a.gids) {
		gid = a.gids[index]
	}
	return gid, gid.Address != [16]byte{}
}

// reaches tells whether packets that a sends along a path arrive at another adapter.
func (a *Adapter) reaches(other *Adapter, path *Path) bool {
	switch {
	case a.down || other.down || a.infiniBand() != other.infiniBand():
		return false
	case a.infiniBand():
		return path.LID == other.spec.LID
	}
	// A packet to an address of the host itself carries the MAC address of the
	// interface that sent it, so the two may belong to different entries.
	var hasMAC, hasGID bool
	for i := range other.gids {
		gid := &other.gids[i]
		hasMAC, hasGID = hasMAC || gid.MAC == path.MAC, hasGID || gid.Address == path.GID
	}
	return hasMAC && hasGID && path.GID != [16]byte{}
}

// QP, CQ and SRQ return the adapter's queue of a number, or nil.

func (a *Adapter) QP(number uint32) *QP {
	if q := a.fabric.qps[number]; q != nil && q.adapter == a {
		return q
	}
	return nil
}

func (a *Adapter) CQ(number uint32) *CQ {
	if c := a.fabric.cqs[number]; c != nil && c.adapter == a {
		return c
	}
	return nil
}

func (a *Adapter) SRQ(number uint32) *SRQ {
	if s := a.fabric.srqs[number]; s != nil && s.adapter == a {
		return s
	}
	return nil
}

// Reset drops every object and address, as firmware does when it starts again.
func (a *Adapter) Reset() {
	a.gids, a.keys = nil, keyTable{memory: a.spec.Memory, budget: &a.budget}
	for _, q := range slices.Clone(a.fabric.ordered) {
		if q.adapter == a {
			q.windows = 0
			q.Destroy()
		}
	}
	// With no queue pair left, none of these is in use.
	for _, c := range a.fabric.cqs {
		if c.adapter == a {
			_ = c.Destroy()
		}
	}
	for _, s := range a.fabric.srqs {
		if s.adapter == a {
			_ = s.Destroy()
		}
	}
	a.budget = budget{}
}
