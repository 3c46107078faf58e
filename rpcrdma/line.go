package rpcrdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/backoff"
	"github.com/verbena-rdma/verbena/internal/transport/redial"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/requester"
	"github.com/verbena-rdma/verbena/rpcrdma/internal/trace"
)

// line is a client's way to its server: one connection at a time, which it makes again when
// it is lost, and the calls that wait for it.
type line struct {
	client *Client
	// up mirrors current, for the choice of a line. reviving is set while a connection is
	// wanted although no call waits.
	up, reviving atomic.Bool

	endpoint *endpoint     // its lock guards the fields below
	current  *clientConn   // takes new calls; nil while there is none
	conns    []*clientConn // those not torn down yet
	terms    Terms
	outage   redial.Outage
	dialing  bool
	dialErr  error // of the last attempt, while there is no connection
}

func newLine(client *Client) *line {
	l := &line{client: client, outage: redial.Outage{Timeout: client.config.ReconnectTimeout}}
	l.endpoint = newEndpoint(client.config.Trace, l.advance, l.explainUnsent)
	return l
}

// open makes the first connection.
func (l *line) open(ctx context.Context) error {
	c, err := l.connect(ctx, l.client.config.CM)
	if err != nil {
		return err
	}
	if l == l.client.lines[0] {
		// The name may stand for several servers, and only this one knows the calls so far.
		l.client.address = c.cm.RemoteAddr().String()
	}
	l.endpoint.mu.Lock()
	defer l.endpoint.mu.Unlock()
	l.adopt(c)
	return nil
}

func (l *line) connect(ctx context.Context, cm rdmacm.Config) (*clientConn, error) {
	ctx, cancel := context.WithTimeout(ctx, l.client.config.ConnectTimeout)
	defer cancel()
	c := &clientConn{line: l}
	if _, err := rdmacm.Dial(ctx, l.client.address, &cm, c.prepare); err != nil {
		c.discard()
		return nil, err
	}
	return c, nil
}

// adopt makes c the current connection.
func (l *line) adopt(c *clientConn) {
	c.start()
	l.current, l.conns = c, append(l.conns, c)
	l.up.Store(true)
	if before, now := l.terms.Path.MTU, c.cm.Path().MTU; now < before && l.endpoint.queue.SuspectsMTU() {
		slog.Warn("large RPC calls lost their connections, so the client has lowered its MTU; give both interfaces and each switch the same",
			"server", l.client.address, "from", before, "to", now)
	}
	l.terms = Terms{c.cm.Path(), c.pool.Strategy(), c.link.SendLimit(), c.link.RecvLimit()}
	if closed := l.endpoint.queue.Closed(); closed != nil {
		c.link.Fail(closed)
	}
	l.client.running.Go(c.run)
	l.resume()
}

func (l *line) reconnects() bool { return l.client.config.ReconnectTimeout >= 0 }
func (l *line) queued() bool     { return l.endpoint.queue.Len() > 0 }

// advance sends what is queued, as far as that is possible now.
func (l *line) advance() {
	if l.current != nil {
		l.current.Pump()
	} else {
		l.divert()
		l.startRedial()
	}
}

// divert hands the calls that wait for a lost connection to the client's other lines.
func (l *line) divert() {
	if l.queued() && l.outage.Cause() != nil && slices.ContainsFunc(l.client.lines, (*line).isUp) {
		l.endpoint.queue.Divert()
	}
}

func (l *line) isUp() bool { return l.up.Load() }

// revive has a line that calls now avoid try once more to connect.
func (l *line) revive() {
	if l.reviving.Load() || l.reviving.Swap(true) {
		return
	}
	l.endpoint.mu.Lock()
	defer l.endpoint.mu.Unlock()
	if l.current != nil {
		l.reviving.Store(false)
	} else {
		l.startRedial()
	}
}

func (l *line) wantsConnection() bool { return l.queued() || l.reviving.Load() }

// resume is advance for a goroutine that is not about to poll the current connection.
func (l *line) resume() {
	l.advance()
	l.endpoint.role.HandOff()
}

// These follow the life of each connection: its first reply, the end of its taking
// calls and any reason that was given for that, its failure, and its teardown.

func (l *line) heard() { l.outage.End() }

func (l *line) stepDown(c *clientConn) {
	l.current = nil
	l.up.Store(false)
	l.outage.Lost(c.since, cmp.Or(c.retired, c.link.Err()))
}

func (l *line) retired(cause error) {
	if !errors.Is(cause, errGoingAway) { // this side's own doing, which needs no pause
		l.outage.End()
	}
	if !l.reconnects() {
		l.endpoint.queue.Close(cause)
	}
}

func (l *line) lost(c *clientConn) {
	switch cause := c.link.Err(); {
	case !l.reconnects():
		l.endpoint.queue.Close(cause)
	case errors.Is(cause, requester.ErrRevoking):
		l.outage.End()
	}
}

func (l *line) forget(c *clientConn) {
	l.conns = slices.DeleteFunc(l.conns, func(other *clientConn) bool { return other == c })
	l.resume()
}

func (l *line) explainUnsent(cause error) error {
	switch {
	case l.dialErr != nil && !errors.Is(cause, l.dialErr):
		return fmt.Errorf("%w while the connection was down: %w", cause, l.dialErr)
	case l.dialErr == nil && l.current == nil && l.endpoint.queue.Closed() == nil:
		return fmt.Errorf("%w while the connection was down", cause)
	}
	return cause
}

func (l *line) startRedial() {
	if !l.dialing && l.wantsConnection() && l.reconnects() && l.endpoint.queue.Closed() == nil {
		l.dialing = true
		l.client.running.Go(l.redial)
	}
}

// redial connects again for as long as calls wait, up to ReconnectTimeout.
func (l *line) redial() {
	e := l.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	for l.wantsConnection() && e.queue.Closed() == nil {
		pause, deadline, err := l.outage.Next()
		if err != nil {
			l.reviving.Store(false)
			e.queue.RefuseAll(err)
			break
		}
		cm := l.nextPath()
		e.mu.Unlock()
		c, err := l.connectAfter(pause, deadline, cm)
		e.mu.Lock()
		l.reviving.Store(false)
		if err == nil {
			l.dialing, l.dialErr = false, nil
			e.events.Note(trace.Reconnected, 0, 0, 0, nil)
			l.adopt(c)
			return
		}
		l.outage.Failed(err)
		l.dialErr = l.outage.Cause()
		l.divert()
	}
	l.outage.Rest()
	l.dialing = false
}

// nextPath returns the settings of the next connection.
func (l *line) nextPath() rdmacm.Config {
	cm := l.client.config.CM
	if l.endpoint.queue.SuspectsMTU() {
		cm.MTU = requester.PlainMTU
	}
	return cm
}

func (l *line) connectAfter(pause time.Duration, deadline time.Time, cm rdmacm.Config) (*clientConn, error) {
	ctx, cancel := context.WithDeadline(l.client.life, deadline)
	defer cancel()
	if err := backoff.Sleep(ctx, pause); err != nil {
		return nil, err
	}
	return l.connect(ctx, cm)
}

// addStats adds its counts, and returns its calls in flight and its pinned bytes.
func (l *line) addStats(counts *trace.Counts) (inFlight int, pinned int64) {
	l.endpoint.mu.Lock()
	defer l.endpoint.mu.Unlock()
	counts.Add(l.endpoint.events.Counts())
	inFlight = l.endpoint.queue.Len()
	for _, c := range l.conns {
		inFlight += c.calls.Wanted()
		pinned += c.link.Pinned()
		if c.ownsDomain() {
			pinned += c.domain.Pinned()
		}
	}
	return inFlight, pinned
}

func (l *line) close() {
	l.endpoint.mu.Lock()
	defer l.endpoint.mu.Unlock()
	l.endpoint.queue.Close(oncrpc.ErrClosed)
	for _, c := range l.conns {
		c.link.Fail(oncrpc.ErrClosed)
	}
}
