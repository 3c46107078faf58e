package provider

import (
	"runtime"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/sys"
)

// Mapping is memory outside the Go heap whose addresses stay valid for as long
// as the Mapping is reachable, so that a post or poll that races with Close
// cannot fault. A queue holds its mappings, and ends each method that touches
// them with runtime.KeepAlive of itself.
type Mapping struct {
	kernel sys.Kernel
	bytes  []byte
}

// MapFile maps part of the uverbs file.
func (d Device) MapFile(offset int64, length int, access sys.MapAccess) (*Mapping, error) {
	return d.mapping(d.File.Map(offset, length, access))
}

// MapAnonymous maps zeroed pages.
func (d Device) MapAnonymous(length int) (*Mapping, error) {
	return d.mapping(d.Kernel.MapAnonymous(length))
}

func (d Device) mapping(bytes []byte, err error) (*Mapping, error) {
	if err != nil {
		return nil, err
	}
	return &Mapping{kernel: d.Kernel, bytes: bytes}, nil
}

// Bytes returns the memory.
func (m *Mapping) Bytes() []byte { return m.bytes }

// Base returns the address of the first byte.
func (m *Mapping) Base() unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(m.bytes)) }

// Release gives the pages back at once, and with them the hold on the device
// that a mapping of its file has. The addresses read as zeros until m is
// unreachable. Call it once, when the device no longer uses the memory. It
// does nothing to a nil Mapping.
func (m *Mapping) Release() error {
	if m == nil {
		return nil
	}
	runtime.AddCleanup(m, func(old Mapping) { _ = old.kernel.Unmap(old.bytes) }, *m)
	err := m.kernel.Detach(m.bytes)
	runtime.KeepAlive(m)
	return err
}
