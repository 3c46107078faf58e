package rpcrdma

import "sync"

// allowance is a server's MaxBuffered. Connections get it in order of asking.
type allowance struct {
	mu          sync.Mutex
	limit, used int64
	waiting     fifo[*conn]
}

// take reserves n bytes, or puts c in line to be woken.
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
	a.used += n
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
