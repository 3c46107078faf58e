package sim

import "github.com/verbena-rdma/verbena/internal/abi"

// access is a set of the kernel's access flags.
type access uint32

const (
	mayWriteLocally access = abi.IB_UVERBS_ACCESS_LOCAL_WRITE
	mayWrite        access = abi.IB_UVERBS_ACCESS_REMOTE_WRITE
	mayRead         access = abi.IB_UVERBS_ACCESS_REMOTE_READ
	mayUpdate       access = abi.IB_UVERBS_ACCESS_REMOTE_ATOMIC
	mayBind         access = abi.IB_UVERBS_ACCESS_MW_BIND

	remoteRights = mayWrite | mayRead | mayUpdate
)

// memoryKey is a region or a window.
type memoryKey struct {
	key    uint32
	pd     *pd
	memory []byte // nil for a window that is not bound
	start  uint64 // the address by which requests name memory[0]
	rights access

	pin       pinned // of a region
	windows   int    // bound in a region
	destroyed bool

	window bool
	region *memoryKey // what a window is bound in
	owner  *qp        // what a window is bound by
}

func (m *memoryKey) bound() bool { return m.owner != nil }

// reaches tells whether the key stands for any memory.
func (m *memoryKey) reaches() bool {
	return !m.window || m.bound() && !m.region.destroyed && !m.owner.destroyed
}

func (m *memoryKey) unbind() {
	if m.bound() {
		m.region.windows--
		m.owner.windows--
		m.memory, m.region, m.owner = nil, nil, nil
	}
}

func (m *memoryKey) slice(domain *pd, address, length uint64, need access) (memory []byte, problem string) {
	offset := address - m.start
	switch {
	case m.pd != domain:
		return nil, "the key is of another protection domain"
	case m.rights&need != need:
		return nil, "the key lacks the right"
	case address < m.start || offset > uint64(len(m.memory)) || length > uint64(len(m.memory))-offset:
		return nil, "out of the key's bounds"
	}
	return m.memory[offset : offset+length : offset+length], ""
}

const (
	keyByte = 0xff
	// firstKeyIndex keeps keys clear of terminatorKey.
	firstKeyIndex = 0x1000
	// restingKeys indices stay unused, so that a stale key stays dead for a while.
	restingKeys = 251
)

// keyTable is a device's keys, by the 24-bit index that leads each.
type keyTable struct {
	entries []*memoryKey
	free    []uint32
	variant uint8
}

func (t *keyTable) add(m *memoryKey) {
	index := uint32(len(t.entries))
	if len(t.free) > restingKeys {
		index, t.free = t.free[0], t.free[1:]
	} else {
		t.entries = append(t.entries, nil)
	}
	t.variant++
	t.entries[index], m.key = m, (firstKeyIndex+index)<<8|uint32(t.variant)
}

func (t *keyTable) remove(m *memoryKey) {
	index := m.key>>8 - firstKeyIndex
	t.entries[index], t.free, m.destroyed = nil, append(t.free, index), true
}

// find returns the entry whose present key, low byte included, is key.
func (t *keyTable) find(key uint32) *memoryKey {
	if index := key>>8 - firstKeyIndex; index < uint32(len(t.entries)) {
		if m := t.entries[index]; m != nil && m.key == key {
			return m
		}
	}
	return nil
}

func (t *keyTable) local(key uint32, domain *pd, address, length uint64, need access) (memory []byte, problem string) {
	m := t.find(key)
	if m == nil || m.window {
		return nil, "no region has this key"
	}
	return m.slice(domain, address, length, need)
}

// remote resolves an access that arrived on the queue pair through.
func (t *keyTable) remote(key uint32, through *qp, address, length uint64, need access) (memory []byte, problem string) {
	switch m := t.find(key); {
	case m == nil || !m.reaches():
		return nil, "the key is dead"
	case m.window && m.owner != through:
		return nil, "the window belongs to another queue pair"
	default:
		return m.slice(through.pd, address, length, need)
	}
}
