package nfs4

import (
	"context"
	"time"
)

// block is one piece of a file to read or write.
type block struct {
	offset int64
	data   []byte
	buffer *buffer   // holds data, unless that is the caller's
	asked  time.Time // of a block that is read ahead

	n   int  // bytes moved
	eof bool // a read has met the end of the file
	err error
}

// move reads or writes a block, with as many calls as the server needs.
func (f *File) move(ctx context.Context, access uint32, b *block) {
	if access == accessWrite {
		f.writing.RLock()
		defer f.writing.RUnlock()
		if b.err = f.allows(access, b.offset, len(b.data)); b.err == nil { // Close may have come first
			b.n, b.err = f.log.write(ctx, f, b.offset, b.data, b.buffer)
		}
		return
	}
	for b.err == nil && b.n < len(b.data) && !b.eof {
		b.err = f.do(ctx, func(q *compound) {
			q.read(f.stateIn(q.session), b.offset+int64(b.n), b.data[b.n:])
		}, func(q *compound) {
			if n, eof := q.readResult(); q.outcome() == nil {
				b.n, b.eof = b.n+n, eof
			}
		})
	}
}

// feeder supplies the blocks of a transfer and takes them back, both in order.
type feeder interface {
	// next returns the next block's data and any buffer that holds it, or no data for
	// now. If it returns none while no block is in flight (idle), the transfer ends.
	next(idle bool) ([]byte, *buffer)
	// done takes the part of a block that was moved.
	done(data []byte) error
}

// transfer moves consecutive blocks, several at once, and returns how many bytes
// from offset on are done. Other goroutines move them, so a feeder that blocks holds
// no slot and no lock.
func (f *File) transfer(access uint32, offset int64, feed feeder) (moved int64, err error) {
	ctx, cancel := context.WithCancel(f.fs.ctx)
	defer cancel()
	w := window{lanes: make([]lane, f.fs.client.config.Depth), move: func(b *block) { f.move(ctx, access, b) }}
	if _, own := feed.(*slicer); !own {
		w.spare = &f.fs.client.buffers.spare
	}
	defer w.drain(cancel)
	for {
		for w.widen() {
			data, buffer := feed.next(w.len() == 0)
			if err := f.allows(access, offset, len(data)); err != nil || len(data) == 0 {
				buffer.release()
				if w.narrow(); err != nil {
					return moved, err
				}
				break
			}
			w.push(block{offset: offset, data: data, buffer: buffer})
			offset += int64(len(data))
		}
		if w.len() == 0 {
			return moved, nil
		}
		b := w.awaitOldest()
		moved += int64(b.n)
		if err = b.err; err == nil {
			err = feed.done(b.data[:b.n])
		}
		if w.pop(); err != nil || b.eof {
			return moved, err
		}
	}
}

// window is the blocks of a transfer that are in flight.
type window struct {
	lanes             []lane // a ring
	move              func(*block)
	started, finished int
	spare             *quota // nil if the blocks need no buffers
	borrowed          int    // from spare
}

// lane is a goroutine that moves one block at a time. It serves the whole transfer,
// since growing a new stack costs more than a small call.
type lane struct {
	block
	start, moved chan struct{}
}

func (w *window) len() int { return w.started - w.finished }

// widen makes room for one more block, if it may have any.
func (w *window) widen() bool {
	switch {
	case w.len() == len(w.lanes):
		return false
	case w.len() == 0 || w.spare == nil:
		return true
	case !w.spare.take(1):
		return false
	}
	w.borrowed++
	return true
}

// narrow gives back the room that no block uses.
func (w *window) narrow() {
	if w.borrowed > max(w.len()-1, 0) {
		w.borrowed--
		w.spare.give(1)
	}
}

func (w *window) push(b block) {
	l := &w.lanes[w.started%len(w.lanes)]
	if l.start == nil {
		l.start, l.moved = make(chan struct{}, 1), make(chan struct{}, 1)
		go func() {
			for range l.start {
				w.move(&l.block)
				l.moved <- struct{}{}
			}
		}()
	}
	l.block = b
	l.start <- struct{}{}
	w.started++
}

func (w *window) oldest() *lane { return &w.lanes[w.finished%len(w.lanes)] }

func (w *window) awaitOldest() *block {
	<-w.oldest().moved
	return &w.oldest().block
}

func (w *window) pop() {
	w.oldest().buffer.release()
	w.finished++
	w.narrow()
}

// drain gets every buffer back. Cancelling a call can cost an RDMA connection, so
// the calls first get a moment to end by themselves.
func (w *window) drain(cancel func()) {
	defer time.AfterFunc(cleanupTimeout, cancel).Stop()
	for w.len() > 0 {
		w.awaitOldest()
		w.pop()
	}
	for _, l := range w.lanes[:min(w.started, len(w.lanes))] {
		close(l.start)
	}
}
