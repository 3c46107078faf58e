package sim

import (
	"net/netip"
	"slices"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// resolvePath checks an address as rdma_check_ah_attr does, and on RoCE looks
// its neighbour up. It returns the device there, which is nil if none is.
func (k *Kernel) resolvePath(from *device, path *abi.IbUverbsQpDest) (*device, error) {
	destination := netip.AddrFrom16(path.Dgid)
	source, known := from.gid(int(path.SgidIndex))
	switch {
	case path.PortNum != onlyPort || path.IsGlobal == 0 && !from.InfiniBand:
		return nil, syscall.EINVAL
	case path.IsGlobal != 0 && !known:
		return nil, syscall.ENODATA
	}
	target := k.deviceAt(from, destination, path.Dlid)
	switch {
	case from.InfiniBand || destination.IsMulticast():
	case source.routable() && source.address.Is4In6() != destination.Is4In6():
		return nil, syscall.EINVAL
	case target == nil && destination.Unmap() != silentPeer:
		if _, err := k.route(destination); err != nil {
			return nil, err
		}
		return nil, syscall.ETIMEDOUT
	}
	return target, nil
}

// ah is an address handle. The provider keeps the address itself.
type ah struct{ pd *pd }

func (*ah) busy() bool      { return false }
func (a *ah) free(*context) { a.pd.users-- }

func createAH(c *command, request *abi.IbUverbsCreateAh, response *abi.IbUverbsCreateAhResp) error {
	domain, err := lookUp[*pd](c.ctx, abi.UVERBS_OBJECT_PD, request.PdHandle)
	if err != nil {
		return err
	}
	attr := request.Attr
	target, err := c.ctx.kernel.resolvePath(c.ctx.dev, &abi.IbUverbsQpDest{
		Dgid: attr.Grh.Dgid, SgidIndex: attr.Grh.SgidIndex, Dlid: attr.Dlid, IsGlobal: attr.IsGlobal, PortNum: attr.PortNum,
	})
	if err != nil {
		return err
	}
	if !c.ctx.dev.InfiniBand {
		var driver abi.Mlx5IbCreateAhResp
		driver.ResponseLength = uint32(unsafe.Offsetof(driver.Reserved))
		if len(c.out(abi.UVERBS_ATTR_UHW_OUT)) < int(driver.ResponseLength) {
			return syscall.EINVAL
		}
		if target != nil {
			driver.Dmac = target.mac()
		}
		put(c, abi.UVERBS_ATTR_UHW_OUT, driver)
	}
	domain.users++
	response.AhHandle = c.ctx.add(abi.UVERBS_OBJECT_AH, &ah{domain})
	return nil
}

// member returns the queue pair of a multicast command, and its group.
func member(c *command, handle uint32, gid [16]byte) (*qp, netip.Addr, error) {
	group := netip.AddrFrom16(gid)
	q, err := lookUp[*qp](c.ctx, abi.UVERBS_OBJECT_QP, handle)
	if err == nil && (q.kind != datagram || !group.IsMulticast()) {
		err = syscall.EINVAL
	}
	return q, group, err
}

func attachGroup(c *command, request *abi.IbUverbsAttachMcast, _ *noResponse) error {
	q, group, err := member(c, request.QpHandle, request.Gid)
	if err == nil && !slices.Contains(q.groups, group) {
		q.groups = append(q.groups, group)
	}
	return err
}

func detachGroup(c *command, request *abi.IbUverbsDetachMcast, _ *noResponse) error {
	q, group, err := member(c, request.QpHandle, request.Gid)
	if err != nil {
		return err
	}
	if !slices.Contains(q.groups, group) {
		return syscall.EINVAL
	}
	q.groups = without(q.groups, group)
	return nil
}
