package nfs4_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/nfstest"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// link is a transport in memory. Each message takes its own time, and a call that has
// left still reaches the server after its connection or its caller has gone.
type link struct {
	oncrpc.Client // nfs4 needs no Pipeline
	w             *world
	closed        chan struct{}
	serving       counter
	highestSlot   atomic.Uint32

	mu    sync.Mutex
	conns []connection // each call takes any
}

type connection struct {
	lost   chan struct{}
	backAt time.Time
}

// counter is a wait group that may grow from zero while somebody waits.
type counter struct{ atomic.Int32 }

func (c *counter) Wait() {
	for c.Load() > 0 {
		time.Sleep(time.Second)
	}
}

func newLink(w *world) *link {
	l := &link{w: w, closed: make(chan struct{})}
	for range w.connections {
		l.conns = append(l.conns, connection{lost: make(chan struct{})})
	}
	return l
}

// drop ends the first n connections. The next come after outage.
func (l *link) drop(n int, outage time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range n {
		close(l.conns[i].lost)
		l.conns[i] = connection{make(chan struct{}), time.Now().Add(outage)}
	}
}

func (l *link) Close() error {
	close(l.closed)
	return nil
}

func (l *link) Call(ctx context.Context, call *oncrpc.Call) error {
	call.Resent = false
	sent := false
	fail := func(err error) error {
		if sent {
			l.w.Tell("abandoned")
			err = fmt.Errorf("%w; %w", err, oncrpc.ErrOutcomeUnknown)
		}
		call.SetError(err)
		return err
	}
	for {
		l.mu.Lock()
		conn := l.conns[l.w.n(len(l.conns))]
		lost, outage := conn.lost, time.Until(conn.backAt)
		l.mu.Unlock()
		var (
			connected <-chan time.Time
			replied   <-chan []byte
		)
		switch {
		case ctx.Err() != nil:
			return fail(ctx.Err())
		case isClosed(l.closed):
			return fail(oncrpc.ErrClosed)
		case outage > 0:
			connected = time.After(outage)
		default:
			if call.Resent, sent = sent, true; call.Resent {
				l.w.Tell("resent")
			}
			replied = l.send(call)
		}
		select {
		case reply := <-replied:
			if !isClosed(lost) {
				call.SetReply(reply, nil)
				return call.Err
			}
		case <-connected:
		case <-lost:
		case <-ctx.Done():
		case <-l.closed:
		}
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (l *link) send(call *oncrpc.Call) <-chan []byte {
	const firstOp, slotID = 12, 36 // offsets in the arguments
	if args := call.Args.Bytes(); binary.BigEndian.Uint32(args[firstOp:]) == nfstest.Sequence {
		l.mu.Lock()
		l.highestSlot.Store(max(l.highestSlot.Load(), binary.BigEndian.Uint32(args[slotID:])))
		l.mu.Unlock()
	}
	message, replied := call.Args.AppendTo(call.AppendHeader(nil, 1)), make(chan []byte, 1)
	there, back := l.w.duration(4*time.Millisecond), l.w.duration(4*time.Millisecond)
	l.serving.Add(1)
	go func() {
		defer l.serving.Add(-1)
		var (
			request oncrpc.Request
			reply   oncrpc.Reply
		)
		time.Sleep(there)
		request.Parse(message)
		oncrpc.Serve(context.Background(), l.w.server, &request, &reply)
		time.Sleep(back)
		replied <- reply.AppendTo(reply.AppendHeader(nil, 1))
	}()
	return replied
}
