package rdmacm

import (
	"context"
	"errors"
	"net/netip"
	"sync"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/uverbs"
)

// Conn is one reliable connection, or a request for one. It is safe for
// concurrent use. Its owner must call Close, also after the peer has left.
type Conn struct {
	hub      *hub
	config   Config
	ctx      context.Context
	cancel   context.CancelCauseFunc
	progress chan struct{} // signals the awaited event
	failed   chan error    // or the failure of one attempt of a dial

	// These are set under mu before the Conn is handed out.
	uid           uint64
	device        *device
	unwatch       func() bool
	path          Path
	local, remote netip.AddrPort

	// mu is held over every command, so none follows the identifier's end.
	mu        sync.Mutex
	id        cmID
	hasID     bool
	state     state
	awaited   eventKind
	qp        *uverbs.QP
	srq       bool
	peerData  []byte
	peerLimit depths
	peerECE   uverbs.ECE
}

// Path is the local end of a connection.
type Path struct {
	Device string
	Port   int
	// GID is an IPv4 address for RoCE v2 over IPv4, and else in IPv6 form.
	GID netip.Addr
	// MTU is the most payload bytes in one packet.
	MTU int
}

// state is how far a connection has come, and so what ending it must tell the peer.
type state uint8

const (
	dialling  state = iota // the peer has not accepted yet
	requested              // the peer waits for our answer
	answered               // the dialler has the peer's acceptance, and has yet to confirm it
	accepted               // this side has accepted, and the confirmation may be under way
	connected
	ended
	closed
)

func newConn(h *hub, config Config) *Conn {
	c := &Conn{hub: h, config: config, awaited: noEvent, progress: make(chan struct{}, 1), failed: make(chan error, 1)}
	c.ctx, c.cancel = context.WithCancelCause(context.Background())
	return c
}

// attach takes the path that the kernel chose, and opens its device if need be.
func (c *Conn) attach(route *abi.RdmaUcmQueryRouteResp) error {
	c.local, c.remote = abi.DecodeSockaddr(route.SrcAddr), abi.DecodeSockaddr(route.DstAddr)
	if c.device == nil || c.device.Index() != route.IbdevIndex {
		device, err := c.hub.devices.acquire(route.IbdevIndex, c.config.Device)
		if err != nil {
			return err
		}
		_ = c.detach() // nothing is left on that one
		c.device, c.unwatch = device, context.AfterFunc(device.present, func() { c.end(uverbs.ErrDeviceRemoved) })
	}
	primary := &route.IbRoute[0]
	c.path = Path{Device: c.device.Name(), Port: int(route.PortNum), GID: netip.AddrFrom16(primary.Sgid).Unmap(), MTU: mtuBytes(primary.Mtu)}
	return nil
}

func (c *Conn) detach() error {
	if c.device == nil {
		return nil
	}
	c.unwatch()
	return c.hub.devices.release(c.device)
}

// Device returns the device that the connection runs on. Unless it is
// [Config.Device], all connections on a device share it, and it closes after the last
// of them: do not close it, and close what you made on it before the Conn.
func (c *Conn) Device() *uverbs.Device { return c.device.Device }

// Path returns the device, port, GID and MTU that the route led to.
func (c *Conn) Path() Path { return c.path }

// LocalAddr returns this side's address.
func (c *Conn) LocalAddr() netip.AddrPort { return c.local }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.remote }

// Peer returns what the peer sent, once Dial or Listener.Accept has returned.
// The depths are in this side's view: InitiatorDepth is how many Reads the peer
// will serve. Zero here means none.
func (c *Conn) Peer() Params {
	c.mu.Lock()
	defer c.mu.Unlock()
	return Params{PrivateData: c.peerData, ResponderResources: int(c.peerLimit.responder), InitiatorDepth: int(c.peerLimit.initiator)}
}

// Context ends when the connection does: either side disconnected, the device
// was removed, the path changed or Close was called. [context.Cause] says
// which. Close everything promptly then, since the kernel may be waiting to
// delete the device.
func (c *Conn) Context() context.Context { return c.ctx }

// Disconnect moves the queue pair to the error state, which flushes its work
// requests, and tells the peer. It does not wait for an answer, and does nothing
// if the connection has ended already.
func (c *Conn) Disconnect() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.wrap("disconnect", c.teardown(errWeDisconnected))
}

// Close disconnects, or refuses a request that was not answered, and frees the
// connection. It leaves the queue pair to its owner. A second Close does nothing.
func (c *Conn) Close() error {
	c.mu.Lock()
	if c.state == closed {
		c.mu.Unlock()
		return nil
	}
	err := errors.Join(c.teardown(uverbs.ErrClosed), c.dropID())
	c.state = closed
	c.mu.Unlock()

	return c.wrap("close", errors.Join(err, c.detach(), c.hub.release()))
}

// dropID destroys the identifier, if there is one. The caller holds c.mu.
func (c *Conn) dropID() error {
	c.hub.unregister(c.uid)
	if !c.hasID {
		return nil
	}
	c.hasID = false
	return c.id.destroy()
}

func (c *Conn) wrap(op string, err error) error {
	if err == nil {
		return nil
	}
	wrapped := &OpError{Op: op, Device: c.path.Device, Err: err}
	if c.remote.IsValid() {
		wrapped.Address = c.remote.String()
	}
	return wrapped
}
