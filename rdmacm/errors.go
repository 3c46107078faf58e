package rdmacm

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/uverbs"
)

// Failures of the peer or of the way to it. Failures of this side match
// [uverbs.ErrNoDevice], [uverbs.ErrDeviceRemoved], [uverbs.ErrClosed] or a
// [syscall.Errno].
var (
	// ErrRefused means that the peer's host answered, and said no. The error is a [*RejectError].
	ErrRefused = errors.New("connection refused")
	// ErrUnreachable means that there is no route to the peer, or no answer from it.
	ErrUnreachable = errors.New("the peer is unreachable")
	// ErrDisconnected means that one side ended the connection.
	ErrDisconnected = errors.New("disconnected")
	// ErrAddrChanged means that the local address moved to another port, as in
	// the failover of a bond. A new connection will take the new path.
	ErrAddrChanged = errors.New("the local address moved to another port; connect again")
	// ErrRequestFailed marks an error of [Listener.Accept] that concerns one
	// request, which was refused. The listener goes on.
	ErrRequestFailed = errors.New("a connection request could not be taken")
)

var (
	errPeerDisconnected = fmt.Errorf("%w by the peer", ErrDisconnected)
	errWeDisconnected   = fmt.Errorf("%w by this side", ErrDisconnected)
	errWithdrawn        = fmt.Errorf("%w: the peer gave up while connecting", ErrDisconnected)
	errNoQP             = errors.New("the connection has no queue pair: call CreateQP first")
	errNotRequest       = errors.New("only a request from Listener.Accept can be answered, and only once")
)

// OpError is the error of every operation in this package.
type OpError struct {
	Op      string // such as "dial", "listen" or "accept"
	Address string // the peer's, or the listener's
	Device  string // empty until the device is known
	Err     error
}

func (e *OpError) Error() string {
	text := "rdma " + e.Op
	if e.Address != "" {
		text += " " + e.Address
	}
	if e.Device != "" {
		text += " on " + e.Device
	}
	return text + ": " + e.Err.Error()
}

func (e *OpError) Unwrap() error { return e.Err }

// RejectError is a refusal by the peer. It matches [ErrRefused].
type RejectError struct {
	// Reason is the code of the InfiniBand REJ message.
	Reason int
	// PrivateData is what the peer passed to Reject, padded with zeros.
	PrivateData []byte
}

// Reasons for a REJ message, from the kernel's enum ib_cm_rej_reason.
const (
	rejectNoResources = 3
	rejectTimeout     = 4
	rejectNoListener  = 8
	rejectStale       = 10
	rejectGID         = 12
	rejectMTU         = 26
	rejectReadDepth   = 27
	rejectByProgram   = 28
)

var rejectReasons = map[int]string{
	rejectNoResources: "the peer is out of resources; try again later",
	rejectTimeout:     "the peer gave up waiting",
	rejectNoListener:  "nothing listens for RDMA on that port; check the port, and start the server",
	rejectStale:       "the peer still remembers an older connection; try again",
	rejectGID:         "the peer does not know the GID; check that both sides use the same RoCE version",
	rejectMTU:         "the peer does not support the path's MTU; give both interfaces the same MTU",
	rejectReadDepth:   "the peer cannot serve that many RDMA Reads; lower InitiatorDepth",
	rejectByProgram:   "the peer's program turned it down; it may be at a limit, so see its log",
}

func (e *RejectError) Error() string {
	if mtu := peerMTU(e); mtu != 0 {
		return fmt.Sprintf("%v: the peer takes no MTU above %d", ErrRefused, mtu)
	}
	if reason, ok := rejectReasons[e.Reason]; ok {
		return fmt.Sprintf("%v: %s", ErrRefused, reason)
	}
	return fmt.Sprintf("%v: the peer gave InfiniBand reason %d", ErrRefused, e.Reason)
}

// Is makes the error match [ErrRefused].
func (e *RejectError) Is(target error) bool { return target == ErrRefused }

// explained replaces the text of the errors that it matches, for an errno
// whose own text would mislead.
type explained struct {
	text   string
	causes []error
}

func (e *explained) Error() string   { return e.text }
func (e *explained) Unwrap() []error { return e.causes }

func explain(text string, causes ...error) error { return &explained{text, causes} }

func explainOpen(err error) error {
	switch {
	case errors.Is(err, syscall.ENOENT), errors.Is(err, syscall.ENODEV), errors.Is(err, syscall.ENXIO):
		return explain("no RDMA here: "+channelPath+" is missing; run `sudo modprobe rdma_ucm`, or give the container that device",
			uverbs.ErrNoDevice, err)
	case errors.Is(err, syscall.EACCES):
		return fmt.Errorf("%w; run `sudo chmod 666 %s`", err, channelPath)
	case errors.Is(err, syscall.EPERM):
		return fmt.Errorf("%w; the container's device cgroup forbids it, so use an RDMA device plugin or `--device %s`", err, channelPath)
	}
	return err
}

// explainCommand covers what any command can fail with.
func explainCommand(err error) error {
	switch {
	case errors.Is(err, syscall.EACCES):
		return fmt.Errorf("%w: rdma_cm refuses a process whose credentials have changed; drop privileges before the program starts", err)
	case errors.Is(err, syscall.ENXIO):
		return uverbs.ErrDeviceRemoved
	}
	return err
}

// firstOpenPort is the lowest port that needs no privilege.
const firstOpenPort = 1024

func explainBind(kernel sys.Kernel, local netip.AddrPort, err error) error {
	// That is the kernel's word for a clash in which either address is a wildcard.
	if errors.Is(err, syscall.EADDRNOTAVAIL) && local.Port() != 0 && isLocal(kernel, local.Addr()) {
		err = syscall.EADDRINUSE
	}
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return fmt.Errorf("%w; stop the program that has RDMA port %d (`rdma resource show cm_id` names it), or choose another", err, local.Port())
	case errors.Is(err, syscall.EACCES) && local.Port() != 0 && local.Port() < firstOpenPort:
		return fmt.Errorf("%w: ports below %d need CAP_NET_BIND_SERVICE; grant it, or choose a higher port", syscall.EACCES, firstOpenPort)
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return explain(fmt.Sprintf("%s is not an address of this host; `ip address` lists those", local.Addr()), err)
	case errors.Is(err, syscall.ENODEV):
		return noDeviceFor(kernel, local.Addr(), local.Addr(), err)
	}
	return err
}

func isLocal(kernel sys.Kernel, addr netip.Addr) bool {
	interfaces, _ := kernel.Interfaces() // without them the errno stands
	return addr.IsUnspecified() || addr.IsLoopback() ||
		slices.ContainsFunc(interfaces, func(i sys.Interface) bool { return slices.Contains(i.Addrs, addr.WithZone("")) })
}

// explainResolve is for a failure to find the device and the next hop.
func explainResolve(kernel sys.Kernel, source, peer netip.Addr, err error) error {
	switch {
	case errors.Is(err, syscall.ENODEV):
		return noDeviceFor(kernel, source, peer, err)
	case errors.Is(err, syscall.ETIMEDOUT), errors.Is(err, syscall.EHOSTUNREACH):
		return explain(fmt.Sprintf("%v: the next hop to %s does not answer; check the address and the link", ErrUnreachable, peer), ErrUnreachable, err)
	case errors.Is(err, syscall.ENETUNREACH), errors.Is(err, syscall.EADDRNOTAVAIL):
		return explain(fmt.Sprintf("%v: this host has no route to %s; check the address and `ip route`", ErrUnreachable, peer), ErrUnreachable, err)
	}
	return err
}

// noDeviceFor names the source address and the interface that no device matched.
func noDeviceFor(kernel sys.Kernel, source, peer netip.Addr, err error) error {
	route, routeErr := kernel.Route(peer)
	chosen := source.IsValid()
	if !chosen {
		source = route.Source
	}
	var text string
	switch {
	case routeErr != nil:
		return explainResolve(kernel, source, peer, syscall.ENETUNREACH)
	case peer.IsLoopback():
		text = fmt.Sprintf("no RDMA device serves the loopback address %s; use the address of an RDMA interface", peer)
	case source == peer || chosen:
		text = fmt.Sprintf("no RDMA device serves the local address %s; use the address of an RDMA interface, or add Soft-RoCE with `sudo rpcping rxe add NETDEV`", source)
	default:
		text = fmt.Sprintf("no RDMA device serves the route, which leaves from %s on %s; use the peer's address on the RDMA network, or add Soft-RoCE with `sudo rpcping rxe add %[2]s`",
			source, route.Interface)
	}
	return explain(text, uverbs.ErrNoDevice, err)
}

func silentPeer(err error) error {
	return explain(ErrUnreachable.Error()+": it did not answer in time; check that it has an RDMA device on that address, and that UDP port 4791 (RoCE) gets through",
		ErrUnreachable, err)
}
