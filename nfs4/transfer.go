package nfs4

import (
	"context"
	"os"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// readResults is the size of the results of SEQUENCE, PUTFH and READ, without the
// data. A tight bound lets a small read come inline, with no buffer to register.
const readResults = 12 + 44 + 8 + 16

// block is one piece of a file to read or write.
type block struct {
	access uint32
	offset int64
	data   []byte
	n      int  // bytes moved so far
	eof    bool // a read has met the end of the file

	call *compound // while it is in a pipeline
	err  error     // with which the pipeline gave up on it
}

func (f *File) encodeBlock(q *compound, b *block) {
	state, offset, rest := f.stateIn(q.session), b.offset+int64(b.n), b.data[b.n:]
	switch {
	case b.access == accessRead:
		q.read(state, offset, rest)
		q.MaxResults = readResults
	case f.flag&os.O_SYNC != 0:
		q.write(state, offset, fileSync, rest)
	default:
		q.write(state, offset, unstable, rest)
	}
}

func (f *File) decodeBlock(q *compound, b *block) {
	if b.access == accessRead {
		if n, eof := q.readResult(); q.outcome() == nil {
			b.n, b.eof = b.n+n, eof
		}
	} else if w := q.writeResult(len(b.data) - b.n); q.outcome() == nil {
		b.n, b.err = b.n+w.n, f.pending.add(w)
	}
}

// finish moves what is left of a block with blocking calls.
func (f *File) finish(b *block) error {
	for b.err == nil && b.n < len(b.data) && !b.eof {
		err := f.do(f.fs.ctx, func(q *compound) { f.encodeBlock(q, b) }, func(q *compound) { f.decodeBlock(q, b) })
		if err != nil {
			return err
		}
	}
	return b.err
}

// feeder supplies the blocks of a transfer and takes them back, both in order.
type feeder interface {
	// next returns the next block's buffer, or none for now. If it returns none
	// while no block is in flight (idle), the transfer ends.
	next(idle bool) []byte
	// done takes back the part of a buffer that was moved.
	done(data []byte) error
}

// transfer moves consecutive blocks, several at once, and returns how many bytes
// from offset on are done. The pipeline makes only each block's first attempt;
// after a short transfer, a delay or a lost session, blocking calls finish it.
func (f *File) transfer(access uint32, offset int64, feed feeder) (moved int64, err error) {
	w := window{file: f, pipeline: f.fs.client.rpc.Pipeline(), blocks: make([]block, f.fs.client.config.Depth)}
	w.ended = make([]*oncrpc.Call, len(w.blocks))
	defer func() { w.drain(err != nil) }()
	for started, finished := 0, 0; ; finished++ {
		for ; started-finished < len(w.blocks); started++ {
			data := feed.next(started == finished)
			if len(data) == 0 {
				break
			}
			if err := f.allows(access, offset, len(data)); err != nil {
				return moved, err
			}
			b := &w.blocks[started%len(w.blocks)]
			*b, offset = block{access: access, offset: offset, data: data}, offset+int64(len(data))
			w.start(b)
		}
		if started == finished {
			return moved, nil
		}
		b := &w.blocks[finished%len(w.blocks)]
		for b.call != nil {
			if err := w.collect(f.fs.ctx); err != nil {
				return moved, err
			}
		}
		if err := f.finish(b); err != nil {
			return moved + int64(b.n), err
		}
		moved += int64(b.n)
		if err := feed.done(b.data[:b.n]); err != nil || b.eof {
			return moved, err
		}
	}
}

// window is the blocks of a transfer that are in flight.
type window struct {
	file     *File
	pipeline oncrpc.Pipeline
	blocks   []block // a ring
	ended    []*oncrpc.Call
	inFlight int
}

// start sends a block if the session has a slot to spare.
func (w *window) start(b *block) {
	c, q := w.file.fs.client, newCompound()
	if c.usable(w.file.fs.ctx) != nil || !c.acquireSpare(q) {
		q.free()
		return
	}
	q.beginSequence(c.credential, repeatable)
	q.walk(place{from: w.file.handle})
	w.file.encodeBlock(q, b)
	b.call, q.Tag = q, b
	w.inFlight++
	w.pipeline.Start(&q.Call)
}

// collect waits for at least one call to end.
func (w *window) collect(ctx context.Context) error {
	n, err := w.pipeline.Wait(ctx, w.ended)
	for _, call := range w.ended[:n] {
		b, _ := call.Tag.(*block)
		q, c := b.call, w.file.fs.client
		q.beginResults()
		if c.endSequence(q) && q.result(opPutFH) {
			w.file.decodeBlock(q, b)
		}
		if q.Err != nil { // the transport has already tried all that it can
			b.err = c.explain(q.Err)
		}
		b.call = nil
		w.inFlight--
		q.free()
	}
	return err
}

// drain gets every buffer and slot back. Cancelling a call can cost an RDMA
// connection, so even after a failure the calls get a moment to end by themselves.
func (w *window) drain(failed bool) {
	ctx := w.file.fs.ctx
	if failed {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, farewell)
		defer cancel()
	}
	for w.inFlight > 0 {
		if err := w.collect(ctx); err != nil {
			w.pipeline.Cancel(err)
			ctx = context.WithoutCancel(ctx)
		}
	}
}
