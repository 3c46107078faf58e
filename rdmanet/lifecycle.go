package rdmanet

import (
	"context"
	"errors"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/transport/polling"
	"github.com/verbena-rdma/verbena/internal/transport/queues"
	"github.com/verbena-rdma/verbena/internal/transport/quota"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmanet/internal/rsocket"
	"github.com/verbena-rdma/verbena/uverbs"
)

// A connection's life is prepare, the handshake, start, and then run on a goroutine of its
// own, which ends with free.

// prepare makes the connection's resources. After an error too, they must be freed.
func (c *Conn) prepare(config *Config, growth *quota.Account) (params rdmacm.Params, err error) {
	if c.domain, err = frwr.NewDomain(c.cm.Device(), nil); err != nil {
		return params, err
	}
	err = c.pair.Open(c.cm, c.domain.PD(), queues.Config{
		Lock: &c.mu, Polling: config.Polling, SendDepth: sendDepth, RecvDepth: recvDepth, MaxInline: wantedInline,
	})
	if err != nil {
		return params, err
	}
	c.queue = sendQueue{pair: &c.pair, maxInline: c.pair.QP.Config().MaxInline}
	newBuffer := func(access uverbs.Access) buffer {
		return buffer{domain: c.domain, access: access, largest: config.MaxBuffer / 2, account: growth}
	}
	c.out = sender{queue: &c.queue, flow: &c.flow.Out, buffer: newBuffer(0)}
	c.in = receiver{queue: &c.queue, flow: &c.flow, buffer: newBuffer(uverbs.LocalWrite | uverbs.RemoteWrite)}
	if _, err := c.out.buffer.open(0); err != nil {
		return params, err
	}
	if c.list, err = c.in.buffer.open(rsocket.ListSize); err != nil {
		return params, err
	}
	list := half{memory: c.list, mr: c.in.buffer.first}
	hello := c.flow.Greet(list.target(), c.in.buffer.renew(0).target())
	return rdmacm.Params{PrivateData: hello.Bytes(), ResponderResources: rdmacm.NoReads, InitiatorDepth: rdmacm.NoReads}, c.in.repost()
}

func (c *Conn) start(peer rsocket.Hello, config *Config) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.flow.Begin(peer, c.list)
	c.role, c.freed = polling.NewRole(&c.mu), make(chan struct{})
	c.reading.begin(&c.mu, &c.role)
	c.writing.begin(&c.mu, &c.role)
	c.out.begin(&c.mu)
	seat := c.role.Seat(source{c})
	c.pair.Begin(seat.StepDown, queues.Probing{
		Interval: config.KeepAlive,
		Waiting:  func() bool { return config.KeepAlive > 0 },
		Requests: func() uint32 { return uint32(c.queue.posted) },
		Probe:    c.queue.probe,
	})
	c.pair.WatchPeer()
	c.pump()
	go c.run(seat)
}

// run polls when no call does, and tears down. Unread data stays readable after that.
func (c *Conn) run(seat *polling.Seat) {
	c.mu.Lock()
	seat.Run(c.pair.Context())
	c.pair.Fail(context.Cause(c.pair.Context()))
	c.pair.Stop()
	c.pair.Drain(c.in.outstanding, c.handle)
	c.drained = true
	c.reading.notify()
	c.writing.notify()
	c.role.Notify(&c.closing)
	c.mu.Unlock()

	c.freeErr = errors.Join(c.free(), c.cm.Close())
	close(c.freed)
}

// free undoes prepare. It needs no lock, since calls leave a failed pair alone.
func (c *Conn) free() error {
	if c.domain == nil {
		return nil
	}
	return errors.Join(c.pair.Close(), c.in.buffer.close(), c.out.buffer.close(), queues.CloseTwice(c.domain))
}

func (c *Conn) handle(completions []uverbs.Completion) {
	for i := range completions {
		completion := &completions[i]
		if completion.Status != uverbs.Success {
			c.pair.FailAt(completion)
		}
		if completion.ID&receiveID != 0 {
			c.in.complete(completion)
		} else if completion.Status == uverbs.Success {
			c.queue.retire(completion.ID)
		}
	}
	if len(completions) == 0 {
		return
	}
	if c.in.unread() != nil || c.flow.Peer != rsocket.Open {
		c.reading.notify()
	}
	c.writing.notify()
	c.role.Notify(&c.closing)
}

func (c *Conn) pump() {
	if c.pair.Err() == nil {
		c.out.pump()
		c.in.pump()
	}
}

// poll is for a Write, which may never have to wait.
func (c *Conn) poll() {
	if c.pair.Err() != nil {
		return
	}
	if completions := c.pair.Poll(); len(completions) > 0 {
		c.handle(completions)
		c.pump()
	}
}

// source is a Conn as a [polling.Source], whose methods are not for users.
type source struct{ c *Conn }

func (s source) Wait(ctx context.Context) ([]uverbs.Completion, error) { return s.c.pair.Wait(ctx) }
func (s source) Handle(completions []uverbs.Completion)                { s.c.handle(completions) }
func (s source) Pump()                                                 { s.c.pump() }
func (s source) Wake()                                                 { s.c.pair.Wake() }

// NeedsPolling is always true: the peer may send at any time, and then needs its credits back.
func (source) NeedsPolling() bool { return true }
