package rpcrdma

import "sync"

// allowance is a server's MaxBuffered. Connections get it in order of asking.
type allowance struct {
	mu          sync.Mutex
	limit, used int64
	waiting     fifo[*conn]
}

// leaseAhead is what a connection takes beyond its need, while there is plenty,
// so that a batch of calls costs one turn of the lock that all connections share.
const leaseAhead = 4 << 20

// lease makes c.leased cover n bytes more than c.buffered, if there is room.
func (c *conn) lease(n int64) bool {
	missing := c.buffered + n - c.leased
	return missing <= 0 && !c.inAllowanceLine || c.server.buffered.take(c, max(missing, 0))
}

// returnLease gives back what the connection's exchanges do not use.
func (c *conn) returnLease() {
	if surplus := c.leased - c.buffered; surplus > 0 {
		c.leased = c.buffered
		c.server.buffered.release(surplus)
	}
}

// take adds n bytes to c's lease, or puts c in line to be woken.
func (a *allowance) take(c *conn, n int64) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	first := a.waiting.len() == 0 || a.waiting.first() == c
	if !first || a.used > 0 && a.used+n > a.limit {
		if !c.inAllowanceLine {
			c.inAllowanceLine = true
			a.waiting.push(c)
		}
		return false
	}
	if a.used+n+leaseAhead <= a.limit/2 {
		n += leaseAhead
	}
	a.used += n
	c.leased += n
	a.leaveLocked(c)
	return true
}

func (a *allowance) release(n int64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.used -= n
	a.wakeFirst()
}

func (a *allowance) leave(c *conn) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.leaveLocked(c)
}

func (a *allowance) leaveLocked(c *conn) {
	if c.inAllowanceLine {
		c.inAllowanceLine = false
		withdraw(&a.waiting, c)
		a.wakeFirst()
	}
}

func (a *allowance) wakeFirst() {
	if a.waiting.len() > 0 {
		a.waiting.first().cq.Wake()
	}
}
