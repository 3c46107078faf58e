package rdmanl

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// ErrEventsLost means that events came faster than they were read. List the
// devices again; the Watcher goes on working.
var ErrEventsLost = errors.New("events were lost")

// EventType is what happened to a device.
type EventType uint8

// The events of Linux 6.12. Later kernels have more.
const (
	DeviceAdded    EventType = abi.RDMA_REGISTER_EVENT
	DeviceRemoved  EventType = abi.RDMA_UNREGISTER_EVENT
	NetdevAttached EventType = abi.RDMA_NETDEV_ATTACH_EVENT
	NetdevDetached EventType = abi.RDMA_NETDEV_DETACH_EVENT
)

func (t EventType) String() string {
	return name(t, "REGISTER", "UNREGISTER", "NETDEV_ATTACH", "NETDEV_DETACH")
}

// Event is a change to a device, as `rdma monitor` shows it.
type Event struct {
	Type   EventType
	Index  uint32
	Name   string
	Port   int    // only in events about a network interface
	Netdev string // only in NetdevAttached
}

func readEvent(a attributes) Event {
	return Event{
		Type:   EventType(a.u8(abi.RDMA_NLDEV_ATTR_EVENT_TYPE)),
		Index:  a.u32(abi.RDMA_NLDEV_ATTR_DEV_INDEX),
		Name:   a.text(abi.RDMA_NLDEV_ATTR_DEV_NAME),
		Port:   int(a.u32(abi.RDMA_NLDEV_ATTR_PORT_INDEX)),
		Netdev: a.text(abi.RDMA_NLDEV_ATTR_NDEV_NAME),
	}
}

// Watcher receives device events. One goroutine at a time may call Next. Close
// is safe from any, and ends a wait.
type Watcher struct {
	conn    *Conn
	pending []Event
}

// Watch starts to collect device events. Before Linux 6.12 it fails with
// errors.ErrUnsupported. To miss nothing, call it first and list devices after.
func Watch() (*Watcher, error) {
	conn, err := Dial()
	if err != nil {
		return nil, err
	}
	if err := conn.subscribe(); err != nil {
		_ = conn.Close()
		return nil, fail("watch devices", err)
	}
	return &Watcher{conn: conn}, nil
}

func (c *Conn) subscribe() error {
	system, err := get(c, newRequest(abi.RDMA_NLDEV_CMD_SYS_GET, 0), readSystem)
	if err != nil {
		return err
	}
	if !system.Events {
		return fmt.Errorf("%w: device events need Linux 6.12 or later", errors.ErrUnsupported)
	}
	return explain(c.socket.JoinGroup(abi.RDMA_NL_GROUP_NOTIFY))
}

// Next waits for an event, or for ctx to end.
func (w *Watcher) Next(ctx context.Context) (Event, error) {
	for len(w.pending) == 0 {
		if err := w.receive(ctx); err != nil {
			return Event{}, fail("wait for a device event", err)
		}
	}
	event := w.pending[0]
	w.pending = w.pending[1:]
	return event, nil
}

func (w *Watcher) receive(ctx context.Context) error {
	socket := w.conn.socket
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = socket.SetReadDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	messages, err := socket.Receive()
	if !stop() {
		<-interrupted
		_ = socket.SetReadDeadline(time.Time{})
	}
	switch {
	case errors.Is(err, syscall.ENOBUFS):
		return ErrEventsLost
	case err != nil && ctx.Err() != nil:
		return ctx.Err()
	case err != nil:
		return err
	}
	for _, message := range messages {
		if message.Header.Type != messageType(abi.RDMA_NLDEV_CMD_MONITOR) {
			continue
		}
		event, err := decode(message.Data, readEvent)
		if err != nil {
			return err
		}
		w.pending = append(w.pending, event)
	}
	return nil
}

// Close stops the Watcher.
func (w *Watcher) Close() error { return w.conn.Close() }
