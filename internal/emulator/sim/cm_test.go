//go:build linux

package sim_test

import (
	"encoding/binary"
	"net/netip"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
)

// channel is an open rdma_cm device.
type channel struct {
	testing.TB
	*sim.Kernel
	file     sys.File
	response []byte
}

func newChannel(t testing.TB, k *sim.Kernel) *channel {
	c := &channel{t, k, must.Value(k.Open("/dev/infiniband/rdma_cm")), must.Value(k.MapAnonymous(512))}
	t.Cleanup(func() { is(t, c.file.Close(), nil) })
	return c
}

func command[T any](c *channel, number uint32, body T) error {
	header := abi.RdmaUcmCmdHdr{Cmd: number, In: uint16(len(abi.Bytes(&body))), Out: uint16(len(c.response))}
	return c.file.Write(append(abi.Bytes(&header), abi.Bytes(&body)...))
}

func ask[Response, T any](c *channel, number uint32, body T) Response {
	c.Helper()
	is(c, command(c, number, body), nil)
	return abi.Decode[Response](c.response)
}

func socketAddress(text string) (b [28]byte) {
	address := netip.MustParseAddrPort(text)
	binary.NativeEndian.PutUint16(b[:], syscall.AF_INET)
	be.PutUint16(b[2:], address.Port())
	copy(b[4:], address.Addr().AsSlice())
	return b
}

func (c *channel) newID() uint32 {
	return ask[uint32](c, abi.RDMA_USER_CM_CMD_CREATE_ID, abi.RdmaUcmCreateId{Uid: 7, Response: address(c.response), Ps: abi.RDMA_PS_TCP})
}

func (c *channel) destroy(id uint32) {
	ask[uint32](c, abi.RDMA_USER_CM_CMD_DESTROY_ID, abi.RdmaUcmDestroyId{Response: address(c.response), Id: id})
}

func (c *channel) next(want sim.CMEventType) *abi.RdmaUcmEventResp {
	c.Helper()
	event := ask[abi.RdmaUcmEventResp](c, abi.RDMA_USER_CM_CMD_GET_EVENT, address(c.response))
	equal(c, "the event", sim.CMEventType(event.Event), want)
	return &event
}

func (c *channel) quiet() {
	c.Helper()
	is(c, command(c, abi.RDMA_USER_CM_CMD_GET_EVENT, address(c.response)), syscall.EAGAIN)
}

func (c *channel) bind(id uint32, local string) error {
	return command(c, abi.RDMA_USER_CM_CMD_BIND_IP, abi.RdmaUcmBindIp{Addr: socketAddress(local), Id: id})
}

func (c *channel) listen(local string, backlog uint32) uint32 {
	id := c.newID()
	is(c, c.bind(id, local), nil)
	is(c, command(c, abi.RDMA_USER_CM_CMD_LISTEN, abi.RdmaUcmListen{Id: id, Backlog: backlog}), nil)
	return id
}

func (c *channel) resolve(peer string) uint32 {
	id := c.newID()
	is(c, command(c, abi.RDMA_USER_CM_CMD_RESOLVE_IP, abi.RdmaUcmResolveIp{DstAddr: socketAddress(peer), Id: id, TimeoutMs: 1}), nil)
	return id
}

func (c *channel) route(peer string) uint32 {
	id := c.resolve(peer)
	c.next(sim.AddrResolved)
	is(c, command(c, abi.RDMA_USER_CM_CMD_RESOLVE_ROUTE, abi.RdmaUcmResolveRoute{Id: id, TimeoutMs: 1}), nil)
	c.next(sim.RouteResolved)
	return id
}

const server = "192.0.2.1:2000"

var request = abi.RdmaUcmConnParam{
	QpNum: 11, Valid: 1, ResponderResources: 4, InitiatorDepth: 2, RetryCount: 9, RnrRetryCount: 3,
	PrivateData: [256]byte{1, 2, 3}, PrivateDataLen: 2,
}

func (c *channel) connect(id uint32, params abi.RdmaUcmConnParam) error {
	return command(c, abi.RDMA_USER_CM_CMD_CONNECT, abi.RdmaUcmConnect{Id: id, ConnParam: params})
}

func (c *channel) dial(peer string) uint32 {
	id := c.route(peer)
	is(c, c.connect(id, request), nil)
	return id
}

func (c *channel) accept(id uint32, params abi.RdmaUcmConnParam) error {
	return command(c, abi.RDMA_USER_CM_CMD_ACCEPT, abi.RdmaUcmAccept{Uid: 8, Id: id, ConnParam: params})
}

func (c *channel) advice(id, state uint32) abi.IbUverbsQpAttr {
	c.Helper()
	return ask[abi.IbUverbsQpAttr](c, abi.RDMA_USER_CM_CMD_INIT_QP_ATTR, abi.RdmaUcmInitQpAttr{Response: address(c.response), Id: id, QpState: state})
}

// between runs a test with a listener's channel and a client's, on simulated time.
func between(t *testing.T, test func(t *testing.T, active, passive *channel)) {
	synctest.Test(t, func(t *testing.T) {
		k := newKernel(t, nil)
		test(t, newChannel(t, k), newChannel(t, k))
	})
}

func TestAConnectionsWholeLife(t *testing.T) {
	between(t, func(t *testing.T, active, passive *channel) {
		listener := passive.listen(server, 0)
		client := active.route(server)
		equal(t, "the first INIT's rights", active.advice(client, 1).QpAccessFlags, 0)
		is(t, active.connect(client, abi.RdmaUcmConnParam{Valid: 1, PrivateDataLen: 57}), syscall.EINVAL)
		is(t, active.connect(client, request), nil)

		event := passive.next(sim.ConnectRequest)
		equal(t, "the request names the listener's uid, and a new identifier", event.Uid == 7 && event.Id != listener, true)
		equal(t, "the request", *event.Param.Conn(), abi.RdmaUcmConnParam{
			QpNum: 11, ResponderResources: 2, InitiatorDepth: 4, RetryCount: 7, RnrRetryCount: 3, PrivateData: [256]byte{1, 2}, PrivateDataLen: 56,
		})
		accepted := event.Id
		serverRTR, serverRTS := passive.advice(accepted, 2), passive.advice(accepted, 3)
		equal(t, "the server's RNR count, which the client chose", serverRTS.RnrRetry, 3)
		is(t, passive.accept(accepted, abi.RdmaUcmConnParam{QpNum: 22, Valid: 1, InitiatorDepth: 1, RnrRetryCount: 5}), nil)

		equal(t, "the response", *active.next(sim.ConnectResponse).Param.Conn(),
			abi.RdmaUcmConnParam{QpNum: 22, ResponderResources: 1, RnrRetryCount: 5, PrivateDataLen: 196})
		equal(t, "the second INIT's rights", active.advice(client, 1).QpAccessFlags, remoteWrite|remoteRead|remoteAtomic)
		rtr, rts := active.advice(client, 2), active.advice(client, 3)
		equal(t, "the masks", [2]uint32{rtr.QpAttrMask, rts.QpAttrMask}, [2]uint32(stepMasks[2:]))
		equal(t, "the peers", [2]uint32{rtr.DestQpNum, serverRTR.DestQpNum}, [2]uint32{22, 11})
		equal(t, "the sequence numbers", [2]uint32{rts.SqPsn, rtr.RqPsn}, [2]uint32{serverRTR.RqPsn, serverRTS.SqPsn})
		equal(t, "the depths and RNR count", [3]uint8{rtr.MaxDestRdAtomic, rts.MaxRdAtomic, rts.RnrRetry}, [3]uint8{1, 0, 5})
		passive.quiet()
		is(t, active.accept(client, abi.RdmaUcmConnParam{}), nil)
		equal(t, "the uid after ACCEPT", passive.next(sim.Established).Uid, 8)
		active.quiet()

		is(t, command(active, abi.RDMA_USER_CM_CMD_DISCONNECT, client), nil)
		passive.next(sim.Disconnected)
		active.quiet()
		is(t, command(passive, abi.RDMA_USER_CM_CMD_DISCONNECT, accepted), nil)
		active.next(sim.Disconnected)
		time.Sleep(time.Minute)
		active.next(sim.TimewaitExit)
	})
}

func TestConnectingFails(t *testing.T) {
	between(t, func(t *testing.T, active, passive *channel) {
		for peer, errno := range map[string]syscall.Errno{
			sim.AbsentPeer: syscall.ETIMEDOUT, sim.EthernetPeer: syscall.ENODEV, "203.0.113.1": syscall.ENETUNREACH,
		} {
			active.resolve(peer + ":1")
			equal(t, "the status for "+peer, active.next(sim.AddrError).Status, -uint32(errno))
		}
		active.dial(server)
		equal(t, "the reason with no listener", active.next(sim.Rejected).Status, 8)
		active.dial(sim.SilentPeer + ":1")
		time.Sleep(time.Minute)
		active.quiet()
		time.Sleep(time.Minute)
		active.next(sim.Unreachable)

		listener := passive.listen(server, 1)
		active.dial(server)
		reject := abi.RdmaUcmReject{Id: passive.next(sim.ConnectRequest).Id, PrivateDataLen: 1, PrivateData: [256]byte{9, 9}}
		is(t, command(passive, abi.RDMA_USER_CM_CMD_REJECT, reject), nil)
		event := active.next(sim.Rejected)
		equal(t, "the reason", event.Status, 28)
		equal(t, "the rejection", *event.Param.Conn(), abi.RdmaUcmConnParam{PrivateData: [256]byte{9}, PrivateDataLen: 148})

		// A client that gives up tells an identifier that takes no events yet.
		active.destroy(active.dial(server))
		is(t, passive.accept(passive.next(sim.ConnectRequest).Id, request), syscall.EINVAL)
		passive.quiet()

		// A full backlog drops a request, which is sent again.
		active.dial(server)
		active.dial(server)
		passive.next(sim.ConnectRequest)
		passive.quiet()
		time.Sleep(5 * time.Second)
		passive.destroy(listener)
		active.next(sim.Rejected)
		active.quiet()
	})
}

func TestBindingFails(t *testing.T) {
	between(t, func(t *testing.T, c, _ *channel) {
		c.listen(server, 0)
		for local, errno := range map[string]syscall.Errno{
			server: syscall.EADDRINUSE, "0.0.0.0:2000": syscall.EADDRNOTAVAIL, "192.0.2.1:1023": syscall.EACCES,
			"203.0.113.1:0": syscall.EADDRNOTAVAIL, "198.51.100.1:0": syscall.ENODEV,
		} {
			is(t, c.bind(c.newID(), local), errno)
		}
	})
}

func TestAnIdentifierMigratesWithItsEvents(t *testing.T) {
	between(t, func(t *testing.T, from, to *channel) {
		id := from.resolve(server)
		ask[uint32](to, abi.RDMA_USER_CM_CMD_MIGRATE_ID, abi.RdmaUcmMigrateId{Response: address(to.response), Id: id, Fd: uint32(from.file.Fd())})
		from.quiet()
		to.next(sim.AddrResolved)
		is(t, from.bind(id, server), syscall.EINVAL)
	})
}

func TestEventsAreHeldInjectedAndEndedByRemoval(t *testing.T) {
	between(t, func(t *testing.T, c, wildcard *channel) {
		wildcard.listen("0.0.0.0:2000", 0)
		c.OnCMEvent(func(sim.CMEvent) connectx.Fault { return connectx.Hold })
		id := c.resolve(server)
		c.OnCMEvent(nil)
		c.InjectCMEvent(sim.CMEvent{ID: id, Type: sim.AddrChange})
		c.Release()
		c.RemoveDevice("mlx5_0")
		for _, want := range []sim.CMEventType{sim.AddrChange, sim.AddrResolved, sim.DeviceRemoval} {
			c.next(want)
		}
		wildcard.quiet()
		is(t, c.connect(id, request), syscall.ENXIO)
		c.destroy(id)
	})
}
