package rdmanet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmanet/internal/rsocket"
)

// network is the name in errors.
const network = "rdma"

// ErrProtocol means that the peer does not speak rsockets, or has broken its rules.
var ErrProtocol = rsocket.ErrProtocol

var (
	errPeerClosed = fmt.Errorf("%w: the peer has closed the connection", syscall.EPIPE)
	errShutDown   = fmt.Errorf("%w: CloseWrite has been called", syscall.EPIPE)
)

// lost is the error of a connection that has ended without the peer's Close.
func lost(cause error) error { return fmt.Errorf("%w: %w", syscall.ECONNRESET, cause) }

// connectError is a failure of the connection manager, as a user of TCP tests for it.
type connectError struct {
	text  string
	cause error
}

func opError(op string, addr net.Addr, cause error) error {
	text := cause.Error()
	if inner, ok := cause.(*rdmacm.OpError); ok { //nolint:errorlint // only the outermost repeats the operation
		text = inner.Err.Error()
		if addr == nil {
			text = inner.Address + ": " + text
		}
	}
	return &net.OpError{Op: op, Net: network, Addr: addr, Err: &connectError{text, cause}}
}

func (e *connectError) Error() string { return e.text }
func (e *connectError) Unwrap() error { return e.cause }
func (e *connectError) Timeout() bool { return errors.Is(e.cause, context.DeadlineExceeded) }

func (e *connectError) Is(target error) bool {
	return target == syscall.ECONNREFUSED && errors.Is(e.cause, rdmacm.ErrRefused)
}
