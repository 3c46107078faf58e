package connectx

// Control is a test's hold on a Fabric. It is safe for concurrent use: each
// method takes the fabric's lock.
type Control struct{ fabric *Fabric }

// Control returns the fabric's.
func (f *Fabric) Control() Control { return Control{f} }

// locked is for use as: f, unlock := c.locked(); defer unlock().
func (c Control) locked() (f *Fabric, unlock func()) {
	c.fabric.lock.Lock()
	return c.fabric, c.fabric.lock.Unlock
}

// Inject makes one piece of work go wrong.
func (c Control) Inject(fault Fault, match Match) *Injection {
	f, unlock := c.locked()
	defer unlock()
	return f.faults.Add(fault, match.Skip, match.matches)
}

// OnWork shows hook all work, once each, and applies the fault that it returns.
// The hook runs with the lock held. Nil removes it.
func (c Control) OnWork(hook func(Work) Fault) {
	f, unlock := c.locked()
	defer unlock()
	f.faults.Hook = hook
}

// Release lets go of all that is held: completions, then requests. For a delay,
// call it from a timer.
func (c Control) Release() {
	f, unlock := c.locked()
	defer unlock()
	for _, q := range f.ordered {
		q.sq.release(q)
		q.receipts.release(q)
		if q.sq.fault == Hold {
			q.sq.fault = NoFault
		}
	}
	f.serve(f.ordered...)
}

// FailQP moves a queue pair to the error state, as a fatal error of the
// adapter does. Its peer finds out when it next sends.
func (c Control) FailQP(number uint32) {
	c.failWhere(func(q *QP) bool { return q.num == number && q.context.State != StateReset })
}

// FailConnections is FailQP for both ends of every connection.
func (c Control) FailConnections() {
	c.failWhere(func(q *QP) bool { return q.transport <= Unreliable && q.context.State.receives() })
}

func (c Control) failWhere(chosen func(*QP) bool) {
	f, unlock := c.locked()
	defer unlock()
	for _, q := range f.ordered {
		if chosen(q) && q.context.State != StateError {
			q.notify(EventQPFatal)
			q.fail()
		}
	}
	f.retries.serve()
}

// Break cuts the path of one connection, with no event on either side. The
// next request in each direction runs out of retries.
func (c Control) Break(number uint32) {
	f, unlock := c.locked()
	defer unlock()
	if q := f.qps[number]; q != nil {
		q.cut = true
	}
}

// Pause stops the adapters. Requests then run and queues flush only in Step,
// StepQP and Run. Commands and the arming of CQs go on working.
func (c Control) Pause() {
	f, unlock := c.locked()
	defer unlock()
	f.paused.Store(true)
}

// Resume does the waiting work, and makes doorbells work at once again.
func (c Control) Resume() {
	f, unlock := c.locked()
	defer unlock()
	f.paused.Store(false)
	if f.serve(f.ordered...); len(f.retries.watched) > 0 {
		f.retries.tickSoon()
	}
}

// Step does one request, or flushes one entry, of the oldest queue pair that
// can move. It tells whether one could.
func (c Control) Step() bool {
	f, unlock := c.locked()
	defer unlock()
	for _, q := range f.ordered {
		if q.step() {
			return true
		}
	}
	return false
}

// StepQP is Step for one queue pair.
func (c Control) StepQP(number uint32) bool {
	f, unlock := c.locked()
	defer unlock()
	q := f.qps[number]
	return q != nil && q.step()
}

func (q *QP) step() bool {
	q.readSendRecord()
	return q.advance()
}

// Run steps until nothing can move, and returns the number of steps. It goes
// by the doorbell records, so it also serves a provider that calls no hook.
func (c Control) Run() (steps int) {
	f, unlock := c.locked()
	defer unlock()
	for {
		n := drain(f.ordered)
		if n == 0 {
			return steps
		}
		steps += n
	}
}

// QPInfo is the adapter's view of a queue pair.
type QPInfo struct {
	Num, Peer uint32
	// State is RESET, INIT, RTR, RTS, SQE or ERR.
	State string
	// Receives counts those that are posted and unused.
	Receives int
	// Sending tells whether the send queue has work left.
	Sending                            bool
	InitiatorDepth, ResponderResources int
	ECE                                uint32
}

// QPs returns the queue pairs, oldest first.
func (c Control) QPs() []QPInfo {
	f, unlock := c.locked()
	defer unlock()
	all := make([]QPInfo, len(f.ordered))
	for i, q := range f.ordered {
		all[i] = QPInfo{
			Num: q.num, Peer: q.context.RemoteQP, State: q.context.State.String(),
			Receives:       int(uint16(loadWord(q.rq.Record, recordReceive)) - q.rq.consumed),
			Sending:        uint16(loadWord(q.sq.Record, recordSend)) != q.sq.next,
			InitiatorDepth: q.context.InitiatorDepth, ResponderResources: q.context.ResponderResources, ECE: q.context.ECE,
		}
	}
	return all
}
