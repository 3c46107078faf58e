package uverbs

import (
	"errors"
	"fmt"
	"math"
	"runtime"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/sys"
)

const (
	remoteAccess = RemoteRead | RemoteWrite | RemoteAtomic
	anyAccess    = remoteAccess | LocalWrite | WindowBind
)

// MR is a registered memory region. It is safe for concurrent use.
type MR struct {
	object
	bytes        []byte
	addr, length uint64
	lkey, rkey   uint32
	pinner       runtime.Pinner
}

// Register pins buf, which may be any memory, and opens it to the device. The
// device can always read it; access adds other rights, and RemoteWrite and
// RemoteAtomic bring LocalWrite with them. Peers address it by its own address.
//
// Every page that buf touches counts towards the limit on locked memory, once
// for each registration. Linux pins for writing with any right but RemoteRead,
// and then refuses read-only memory. Linux 6.12 also refuses the shared mapping
// of a file on disk then, and 6.1 a read-only shared mapping with any rights.
//
// A key is no secret and no promise: mlx5 gives the key of a closed region to
// the next one. A peer that kept the old key reaches the new region, if that
// lies at the same address. [PD.RegisterAt] prevents it.
func (pd *PD) Register(buf []byte, access Access) (*MR, error) {
	return pd.RegisterAt(buf, address(buf), access)
}

// RegisterAt is Register for a region whose first byte requests name as addr,
// which must lie as far into a page as that byte does.
func (pd *PD) RegisterAt(buf []byte, addr uint64, access Access) (*MR, error) {
	mr := &MR{bytes: buf[:len(buf):len(buf)], addr: addr, length: uint64(len(buf))}
	mr.object = pd.child(kindMR, mr)
	if err := mr.create("register memory", func() error { return mr.register(pd, access) }); err != nil {
		return nil, err
	}
	return mr, nil
}

// check returns the rights to ask for. The memory begins at start, as an address or an offset.
func (mr *MR) check(start uint64, access Access) (Access, error) {
	switch page, unknown := uint64(mr.device.kernel.PageSize()), access&^(anyAccess|RelaxedOrdering); {
	case mr.length == 0:
		return 0, invalid("the buffer is empty")
	case (mr.addr-start)%page != 0 || mr.addr+mr.length < mr.addr:
		return 0, invalid("the address %#x must lie %d bytes into a page, as the buffer does, with room for it", mr.addr, start%page)
	case unknown != 0:
		return 0, invalid("unknown access rights %#x", uint32(unknown))
	case access&(RemoteWrite|RemoteAtomic) != 0:
		access |= LocalWrite
	}
	return access, nil
}

func (mr *MR) register(pd *PD, access Access) error {
	d := mr.device
	access, err := mr.check(address(mr.bytes), access)
	if err != nil {
		return err
	}
	pinned := d.kernel.Ledger().Pinned()
	mr.pinner.Pin(&mr.bytes[0])
	request := abi.IbUverbsRegMr{
		Start: address(mr.bytes), HcaVa: mr.addr, Length: mr.length, PdHandle: pd.handle, AccessFlags: uint32(access),
	}
	var response abi.IbUverbsRegMrResp
	if err := mr.created(d.invoke(abi.IB_USER_VERBS_CMD_REG_MR, abi.Bytes(&request), abi.Bytes(&response))); err != nil {
		mr.pinner.Unpin()
		if errors.Is(err, syscall.EFAULT) {
			return fmt.Errorf("%w: the memory is unmapped, read-only or a file's that cannot be pinned for writing; copy it to ordinary memory", err)
		}
		// Other goroutines may have pinned or released memory meanwhile.
		return &provider.PinError{Bytes: mr.pinnedSize(), Pinned: max(pinned, d.kernel.Ledger().Pinned()), Err: err}
	}
	mr.handle, mr.lkey, mr.rkey = response.MrHandle, response.Lkey, response.Rkey
	d.kernel.Ledger().Add(mr.pinnedSize())
	return nil
}

func (mr *MR) pinnedSize() int64 {
	return sys.PinnedSize(uintptr(address(mr.bytes)), len(mr.bytes), mr.device.kernel.PageSize())
}

func (mr *MR) release() error {
	mr.device.kernel.Ledger().Add(-mr.pinnedSize())
	mr.pinner.Unpin()
	return nil
}

// LKey returns the key by which this side's requests name the region.
func (mr *MR) LKey() uint32 { return mr.lkey }

// RKey returns the key by which a peer's requests name the region.
func (mr *MR) RKey() uint32 { return mr.rkey }

// Addr returns the address of the first byte, for a peer's RemoteAddr.
func (mr *MR) Addr() uint64 { return mr.addr }

// Len returns the size in bytes.
func (mr *MR) Len() uint64 { return mr.length }

// Bytes returns the memory, or nil for a dma-buf. It stays valid Go memory after Close.
func (mr *MR) Bytes() []byte { return mr.bytes }

// SGE names a part of the region for a request. If the part lies outside the
// region, the request completes with an error.
func (mr *MR) SGE(part []byte) SGE { return mr.SGEAt(address(part)-address(mr.bytes), len(part)) }

// SGEAt is SGE for n bytes at an offset in the region.
func (mr *MR) SGEAt(offset uint64, n int) SGE {
	// A length that does not fit must be refused by the post, not cut short.
	return SGE{Addr: mr.addr + offset, Len: uint32(min(uint64(n), math.MaxUint32)), LKey: mr.lkey}
}

func address(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// Close deregisters the region. Once it has succeeded, neither the device nor
// a peer can reach the memory. Close the windows bound to it first.
func (mr *MR) Close() error { return mr.close() }
