package nfs4

import "sync"

// pendingWrites follows the writes that a server has taken and not yet committed.
// They are safe only if the COMMIT has the same verifier as each of them (RFC 5661,
// section 18.3.3).
type pendingWrites struct {
	mu       sync.Mutex
	taken    uint64 // counts the writes that were not stable
	safe     uint64 // how many of them are committed
	verifier uint64
	lost     error // never clears, since the data is not there to write again
}

func (p *pendingWrites) check(verifier uint64) {
	if p.taken > p.safe && verifier != p.verifier && p.lost == nil {
		p.lost = ErrWriteLost
	}
}

func (p *pendingWrites) add(w written) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.check(w.verifier); !w.stable {
		p.taken, p.verifier = p.taken+1, w.verifier
	}
	return p.lost
}

// mark names the writes that a COMMIT sent now covers, and tells whether it has a use.
func (p *pendingWrites) mark() (uint64, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.taken, p.taken > p.safe && p.lost == nil
}

func (p *pendingWrites) committed(mark, verifier uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.check(verifier)
	p.safe = max(p.safe, mark)
}

func (p *pendingWrites) fail(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.lost == nil {
		p.lost = err
	}
}

func (p *pendingWrites) failure() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.lost
}
