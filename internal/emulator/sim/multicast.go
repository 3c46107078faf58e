package sim

import (
	"net/netip"
	"slices"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/lists"
)

// membership is a multicast group, as the core tells them apart.
type membership struct {
	gid [16]byte
	lid uint16
}

func attachGroup(c *command, request *abi.IbUverbsAttachMcast, _ *noResponse) error {
	q, err := lookUp[*qp](c.ctx, abi.UVERBS_OBJECT_QP, request.QpHandle)
	group := membership{request.Gid, request.Mlid}
	switch {
	case err != nil || slices.Contains(q.groups, group):
		return err
	case q.transport != connectx.Datagram || !netip.AddrFrom16(group.gid).IsMulticast():
		return syscall.EINVAL
	}
	// The core queries the queue pair, to learn its port.
	q.state = statesOfAdapter[q.hardware.Context().State]
	if err := q.hardware.Attach(group.gid); err != nil {
		return errnoOf(err)
	}
	q.groups = append(q.groups, group)
	return nil
}

func detachGroup(c *command, request *abi.IbUverbsDetachMcast, _ *noResponse) error {
	q, err := lookUp[*qp](c.ctx, abi.UVERBS_OBJECT_QP, request.QpHandle)
	group := membership{request.Gid, request.Mlid}
	switch {
	case err != nil:
		return err
	case !slices.Contains(q.groups, group):
		return syscall.EINVAL
	}
	q.groups = lists.Without(q.groups, group)
	q.state = statesOfAdapter[q.hardware.Context().State]
	return errnoOf(q.hardware.Detach(group.gid))
}
