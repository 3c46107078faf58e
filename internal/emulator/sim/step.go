package sim

// Pause stops the adapter. A send doorbell then costs one atomic load, and
// requests run and queues flush only in Step, StepQP and Run. System calls and
// the arming of CQs go on working.
func (k *Kernel) Pause() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.paused.Store(true)
}

// Resume does the waiting work, and makes doorbells work at once again.
func (k *Kernel) Resume() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.paused.Store(false)
	for _, page := range k.registers {
		clear(page.halves[:]) // nothing has cleaned the registers meanwhile
	}
	k.serve(k.ordered)
	if len(k.watched) > 0 {
		k.tickSoon()
	}
}

// Step does one request, or flushes one entry, of the oldest queue pair that
// can move. It tells whether one could.
func (k *Kernel) Step() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, q := range k.ordered {
		if k.step(q) {
			return true
		}
	}
	return false
}

// StepQP is Step for one queue pair.
func (k *Kernel) StepQP(number uint32) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	q := k.qps[number]
	return q != nil && k.step(q)
}

func (k *Kernel) step(q *qp) bool {
	k.readSendRecord(q)
	return k.advance(q)
}

// Run steps until nothing can move, and returns the number of steps. It goes
// by the doorbell records, so it also serves a provider that calls no hook.
func (k *Kernel) Run() (steps int) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for {
		n := k.drain(k.ordered)
		if n == 0 {
			return steps
		}
		steps += n
	}
}
