package nfs4

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// keepAlive runs for the client's life. It renews the lease when no other call
// has, gives the server its way to call back after a reconnect, and enforces
// [Config.Timeout].
func (c *Client) keepAlive() {
	renewal, timeout := time.Duration(c.lease.Load())/4, c.config.Timeout
	interval := renewal
	if timeout > 0 {
		interval = max(min(interval, timeout/4), time.Millisecond)
	}
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for lastHeard, lastRenewed, noCallbacks := time.Now(), time.Now(), c.noCallbacks; ; {
		select {
		case <-c.life.Done():
			return
		case <-noCallbacks:
			noCallbacks = nil // once a tick is enough for a server that keeps asking
			c.restoreBackChannel(interval)
			continue
		case <-ticker.C:
			noCallbacks = c.noCallbacks
		}
		if !c.renewed.Load() && time.Since(lastRenewed) >= renewal/2 {
			c.renew(timeout / 2)
		}
		if c.renewed.Swap(false) {
			lastRenewed = time.Now()
		}
		if timeout > 0 && !c.heard.Load() {
			// The probe gets its time even if this process was stopped meanwhile.
			c.probe(max(timeout-time.Since(lastHeard), timeout/2))
		}
		if c.heard.Swap(false) {
			lastHeard = time.Now()
		} else if timeout > 0 && time.Since(lastHeard) >= timeout && c.life.Err() == nil {
			c.stop(fmt.Errorf("the server has not answered for %v: %w", timeout, os.ErrDeadlineExceeded))
			_ = c.rpc.Close()
			return
		}
	}
}

// renew makes an empty call, within limit unless that is zero. A failure shows as
// silence, and the next real call reports it.
func (c *Client) renew(limit time.Duration) {
	ctx := c.life
	if limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, limit)
		defer cancel()
	}
	_ = c.do(ctx, repeatable, func(*compound) {}, func(*compound) {})
}

// probe asks for a sign of life. NULL needs no slot, and slow calls may hold them all.
func (c *Client) probe(limit time.Duration) {
	ctx, cancel := context.WithTimeout(c.life, limit)
	defer cancel()
	if c.rpc.Call(ctx, &oncrpc.Call{Program: program, Version: version, Procedure: procNull, Credential: c.credential, Idempotent: true}) == nil {
		setFlag(&c.heard)
	}
}

// restoreBackChannel offers the present connection for callbacks. If that fails the
// server asks again.
func (c *Client) restoreBackChannel(limit time.Duration) {
	s := c.session.Load()
	if s.callbackFault.Load() { // only a new session mends that (RFC 8881, section 18.46.3)
		s.slots.close()
		return
	}
	ctx, cancel := context.WithTimeout(c.life, limit)
	defer cancel()
	q := newCompound()
	defer q.free()
	q.begin(c.credential)
	e := q.op(opBindConn)
	e.FixedOpaque(s.id[:])
	e.Uint32(bindForeOrBoth)
	e.Bool(false) // no step up to RDMA mode: a connection has its mode from the start
	c.send(ctx, q)
}
