package rpcrdma

import (
	"context"
	"errors"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/uverbs"
)

// assuredCredits is the grant that a connection can reach whatever the others hold.
const assuredCredits = 16

// sharedDomain serves all connections on a device, so that a buffer is pinned
// once. That is safe because a server hands out no keys.
type sharedDomain struct {
	*frwr.Domain
	users int
}

func (s *Server) useDomain(device *uverbs.Device) (*frwr.Domain, error) {
	s.domainsMu.Lock()
	defer s.domainsMu.Unlock()
	shared := s.domains[device]
	if shared == nil {
		domain, err := frwr.NewDomain(device, &frwr.DomainConfig{Server: true, MaxPinned: s.config.MaxPinned})
		if err != nil {
			return nil, err
		}
		shared = &sharedDomain{Domain: domain}
		s.domains[device] = shared
	}
	shared.users++
	return shared.Domain, nil
}

func (s *Server) releaseDomain(device *uverbs.Device) error {
	s.domainsMu.Lock()
	defer s.domainsMu.Unlock()
	shared := s.domains[device]
	if shared.users--; shared.users > 0 {
		return nil
	}
	delete(s.domains, device)
	return closeFirmly(shared)
}

// welcome accepts a connection and serves it.
func (s *Server) welcome(cm *rdmacm.Conn) {
	c := &conn{endpoint: newEndpoint(callbackCredits, 0, s.config.Trace)}
	c.cm, c.server, c.handler, c.polled = cm, s, s.handler, true
	if err := s.handshake(c); err != nil {
		if c.domain != nil {
			err = errors.Join(err, c.closeLink(), s.releaseDomain(cm.Device()))
		}
		s.refuse(cm, err)
		s.countOut(nil)
		return
	}
	s.mu.Lock()
	c.mu.Lock()
	s.conns[c] = struct{}{}
	c.begin(s.life)
	c.startPatrol()
	c.watchdog = stoppedTimer(c.watch)
	if s.stopped {
		c.fail(oncrpc.ErrServerClosed)
	}
	c.mu.Unlock()
	s.mu.Unlock()
	s.poll(c)
}

func (s *Server) handshake(c *conn) (err error) {
	if c.domain, err = s.useDomain(c.cm.Device()); err != nil {
		return err
	}
	config := &s.config
	c.grant = min(firstCredits, config.Credits)
	// One slot more is for the reply to a first callback.
	err = c.open(linkConfig{
		lock: &c.mu, polling: config.Polling, inlineSize: config.InlineSize,
		slots: c.grant + 1 + spareSlots, maxSlots: config.Credits + callbackCredits + spareSlots,
	})
	if err != nil {
		return err
	}
	c.invalidate = c.agree(config.InlineSize).RemoteInvalidation
	c.canRead = c.cm.Peer().InitiatorDepth > 0
	ctx, cancel := context.WithTimeout(s.accepting, config.StallTimeout)
	defer cancel()
	hello := wire.Hello{RemoteInvalidation: true, SendSize: config.InlineSize, RecvSize: config.InlineSize}
	return c.cm.Accept(ctx, rdmacm.Params{PrivateData: hello.Bytes(), ResponderResources: rdmacm.NoReads})
}

// poll serves a connection until it ends, or the watchdog replaces this goroutine.
func (s *Server) poll(c *conn) {
	c.mu.Lock()
	for c.pump(); c.err == nil; c.pump() {
		if c.draining {
			c.continueDrain()
		}
		if len(c.quick) == 0 && c.poll(c.ctx) != nil {
			c.fail(context.Cause(c.ctx))
		}
		if len(c.quick) > 0 && c.err == nil && !c.runQuick() {
			return
		}
	}
	c.patrol.Stop()
	c.watchdog.Stop()
	s.buffered.leave(c)
	c.shut(c.err)
	c.teardown(func() error { return s.releaseDomain(c.cm.Device()) })
	s.grantedBytes.Add(-c.grantedBytes)
	c.mu.Unlock()
	s.countOut(c)
}

// raiseGrant doubles the grant of a client that asks for more, as far as memory
// allows. Step by step suits Linux's client, which posts its receives late.
func (s *Server) raiseGrant(c *conn) {
	more := min(c.grant, s.config.Credits-c.grant)
	if more == 0 || c.draining {
		return
	}
	var charge int64
	if c.grant+more > assuredCredits {
		charge = int64(more * c.recv.stride())
	}
	if total := s.grantedBytes.Add(charge); charge > 0 && total > s.config.MaxPinned/16 || !c.addSlots(more) {
		s.grantedBytes.Add(-charge)
		return
	}
	c.grant += more
	c.grantedBytes += charge
}
