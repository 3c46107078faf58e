package nfs4

import (
	"context"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/queues"
)

const (
	// aheadLife is how long after it was asked for a block may be used.
	aheadLife = 100 * time.Millisecond
	// No more is asked for than the reader takes in aheadTime, so that little expires, and no
	// more than aheadFactor times what it has read in a row, so that little is wasted.
	aheadTime   = aheadLife * 2 / 5
	aheadFactor = 4
	// readsBeforeAhead lets a random reader take a header and then a body.
	readsBeforeAhead = 2
	// aheadBlocks is how many share what is asked for, until they have their full size.
	aheadBlocks = 4
)

// readAhead fetches what a File's next Reads will want.
type readAhead struct {
	mu     sync.Mutex
	streak streak
	fetch  *fetch // nil while nothing is ahead
	closed bool
	// draining counts the fetches that were dropped, and whose calls are still running.
	draining sync.WaitGroup
}

// streak is Reads that each began where the last had ended, with no long pause and no write.
type streak struct {
	reads         int
	start, end    int64
	began, latest time.Time
	changes       uint64 // the client's count
}

// wanted is how many bytes to have ahead.
func (s *streak) wanted() int64 {
	read, elapsed := s.end-s.start, max(s.latest.Sub(s.began), aheadTime/aheadFactor)
	return int64(float64(read) * float64(aheadTime) / float64(elapsed))
}

// fetch is consecutive blocks, from the File's position on.
type fetch struct {
	window
	cancel func()
	expiry *time.Timer
	next   int64  // the first byte that was not asked for
	head   *block // the oldest, once it has come
	used   int    // of head
}

// read begins a Read, and fills as much of p as it can. passed must follow.
func (r *readAhead) read(f *File, p []byte) (n int) {
	client := f.fs.client
	if client.config.NoReadAhead {
		return 0
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	s, now, changes := &r.streak, time.Now(), client.changes.Load()
	if s.reads == 0 || s.end != f.offset || s.changes != changes || now.Sub(s.latest) >= aheadLife || client.usable(f.fs.ctx) != nil {
		r.drop()
		*s = streak{start: f.offset, end: f.offset, began: now, changes: changes}
	}
	if s.reads, s.latest = s.reads+1, now; r.fetch == nil {
		if s.reads <= readsBeforeAhead || s.wanted() < int64(len(p)) || r.closed {
			return 0
		}
		r.start(f)
	}
	for a := r.fetch; n < len(p); {
		a.extend(f, f.offset+int64(n), s.wanted())
		if a.head == nil && a.len() > 0 {
			a.head, a.used = a.awaitOldest(), 0
		}
		// The end of the file and any error are left to a call of the Read's own.
		if b := a.head; b == nil || b.err != nil || a.used == b.n || now.Sub(b.asked) >= aheadLife {
			r.drop()
			s.reads = 0
			break
		}
		n += a.take(p[n:])
	}
	return n
}

// passed ends a Read.
func (r *readAhead) passed(offset int64, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.streak.end = offset; err != nil {
		r.streak.reads = 0
	}
}

func (r *readAhead) start(f *File) {
	ctx, cancel := context.WithCancel(f.fs.ctx)
	client := f.fs.client
	a := &fetch{cancel: cancel, next: f.offset, window: window{
		lanes: make([]lane, client.config.Depth), spare: &client.buffers.spare, move: func(b *block) { f.move(ctx, accessRead, b) },
	}}
	a.expiry = queues.StoppedTimer(func() { r.expire(a) })
	a.expiry.Reset(aheadLife)
	r.fetch = a
}

// expire frees the buffers of a reader that has stopped.
func (r *readAhead) expire(a *fetch) {
	if !r.mu.TryLock() { // a Read is under way
		a.expiry.Reset(aheadLife)
		return
	}
	defer r.mu.Unlock()
	switch left := aheadLife - time.Since(r.streak.latest); {
	case r.fetch != a:
	case left > 0:
		a.expiry.Reset(left)
	default:
		r.drop()
	}
}

// drop does not wait for the blocks in flight.
func (r *readAhead) drop() {
	a := r.fetch
	if a == nil {
		return
	}
	r.fetch = nil
	if a.expiry.Stop(); a.head != nil {
		a.pop()
	}
	r.draining.Go(func() {
		defer a.cancel()
		a.drain(a.cancel)
	})
}

func (r *readAhead) close() {
	r.mu.Lock()
	r.drop()
	r.closed = true
	r.mu.Unlock()
	r.draining.Wait()
}

// extend asks for blocks until wanted bytes from offset on are covered.
func (a *fetch) extend(f *File, offset, wanted int64) {
	size := min(max(wanted/aheadBlocks&^(pageSize-1), pageSize), int64(f.fs.client.readSize))
	for (a.len() == 0 || a.next-offset+size <= wanted) && (a.head == nil || !a.head.eof) && f.allows(accessRead, a.next, int(size)) == nil && a.widen() {
		b := f.fs.client.buffers.take(int(size))
		a.push(block{offset: a.next, data: b.data, buffer: b, asked: time.Now()})
		a.next += size
	}
}

// take keeps a block that ends the file as the head: later ones may not join up with it.
func (a *fetch) take(p []byte) int {
	n := copy(p, a.head.data[a.used:a.head.n])
	if a.used += n; a.used == a.head.n && !a.head.eof {
		a.pop()
		a.head = nil
	}
	return n
}
