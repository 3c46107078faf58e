package explore

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/oncrpc"
)

const (
	cancelGrace = 100 * time.Millisecond
	// prompt bounds the time from a cancellation or Close to the return: the
	// grace for neighbours, then the wait for a drain, and some slack.
	prompt = cancelGrace + 300*time.Millisecond
	// longestGrace is how long a Verbena server may answer other calls, and not a cancelled one.
	longestGrace = 10 * cancelGrace
	// roundTrip bounds a Cancel that nothing delays but handlers on the polling goroutine.
	roundTrip = cancelGrace / 2
)

// call is a call with what should become of it.
type call struct {
	oncrpc.Call
	id            int
	args, results message
	takes         time.Duration // in its handler
	heeds         bool          // its handler stops waiting when its context ends
	job           *job          // nil for a callback
	callback      *call         // that its handler makes
	buffers       []buffer
	cramped       bool // a buffer is too small for its result

	runs, ends atomic.Int32
}

// buffer is the caller's own memory, which a call lends to the server.
type buffer struct {
	bytes    []byte
	writable bool
}

func (w *world) newBuffer(c *call, size int, writable bool) []byte {
	var b []byte
	if oneIn(w.random, 2) {
		b = w.arena.Alloc(size)
	} else {
		// With neighbours in the same object, which a key must not open.
		const margin = 8
		b = make([]byte, size+2*margin)[margin:][:size:size]
	}
	c.buffers = append(c.buffers, buffer{b, writable})
	return b
}

// newCall makes a call. A plain one is idempotent, and its handler only answers.
func (w *world) newCall(plain bool) *call {
	c := w.encode(anyMessage(w.random, false), anyMessage(w.random, false))
	c.Idempotent = plain || !oneIn(w.random, w.unmarkedOneIn)
	if !plain && oneIn(w.random, w.slowOneIn) {
		c.takes = pause(w.random, pick(w.random, time.Millisecond, 30*time.Millisecond, longestHandler/3))
		c.heeds = oneIn(w.random, 3)
	}
	const alwaysAChunk = 8 << 10
	if !plain && len(c.Buffers) > 0 && len(c.results.bulk[0]) > alwaysAChunk && oneIn(w.random, 8) {
		c.Buffers[0], c.cramped = c.Buffers[0][:len(c.results.bulk[0])-4], true
	}
	if !plain && w.callbacks() != nil && oneIn(w.random, 8) {
		c.callback = w.encode(message{inline: anyBytes(w.random, true)}, message{inline: anyBytes(w.random, true)})
		if oneIn(w.random, 3) {
			// Long enough for the server to cancel some.
			c.callback.takes, c.callback.heeds = pause(w.random, longestHandler/2), oneIn(w.random, 2)
		}
	}
	return c
}

func (w *world) encode(args, results message) *call {
	c := &call{args: args, results: results}
	c.Program, c.Version, c.Procedure = program, 1, 1+uint32(w.random.IntN(2))
	c.Tag, c.MaxResults = c, len(results.inline)+16
	w.mu.Lock()
	defer w.mu.Unlock()
	c.id, w.calls = len(w.calls), append(w.calls, c)
	c.Args.Uint32(uint32(c.id))
	c.Args.Opaque(args.inline)
	for _, item := range args.bulk {
		c.Args.Bulk(append(w.newBuffer(c, len(item), false)[:0], item...))
	}
	for _, item := range results.bulk {
		c.Buffers = append(c.Buffers, w.newBuffer(c, len(item)+pick(w.random, 0, 3, 5000), true))
	}
	return c
}

// job is one goroutine's blocking call, or its pipeline of several.
type job struct {
	client *client
	calls  []*call
	stop   context.CancelFunc

	// Guarded by the world's lock.
	givenUp time.Time // when its context ends; zero for never
	done    bool
}

func (w *world) start(n int) {
	place := w.anyPlace()
	client := w.ready(place)
	if client == nil {
		w.dial(place)
		return
	}
	calls := make([]*call, n)
	for i := range calls {
		calls[i] = w.newCall(false)
	}
	var timeout time.Duration
	slow := slices.ContainsFunc(calls, func(c *call) bool { return c.takes > cancelGrace })
	if w.has(cancels) && (oneIn(w.random, 3) || slow && oneIn(w.random, 2)) {
		timeout = pause(w.random, pick(w.random, time.Millisecond, 50*time.Millisecond, time.Second))
	}
	w.launch(client, calls, timeout)
}

func (w *world) launch(client *client, calls []*call, timeout time.Duration) {
	ctx, stop := context.WithCancel(context.Background())
	j := &job{client: client, calls: calls, stop: stop}
	if timeout > 0 {
		j.givenUp = time.Now().Add(timeout)
		time.AfterFunc(timeout, stop)
	}
	w.mu.Lock()
	w.jobs = append(w.jobs, j)
	for _, c := range calls {
		c.job = j
	}
	w.mu.Unlock()
	w.Tell("start", calls[0].id, "and", len(calls)-1, "more, with timeout", timeout)
	w.spawn(func() {
		if len(calls) == 1 {
			_ = client.Call(ctx, &calls[0].Call)
			w.returned(j, calls[0])
		} else {
			w.pipe(ctx, j)
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		j.done = true
	})
}

func (w *world) pipe(ctx context.Context, j *job) {
	pipeline := j.client.Pipeline()
	batch := make([]*oncrpc.Call, len(j.calls))
	for i, c := range j.calls {
		batch[i] = &c.Call
	}
	pipeline.Start(batch...)
	for {
		n, err := pipeline.Wait(ctx, batch[:min(3, len(batch))])
		for _, done := range batch[:n] {
			w.returned(j, done.Tag.(*call))
		}
		if err != nil {
			pipeline.Cancel(err)
		} else if n == 0 {
			return
		}
	}
}

func (w *world) runningJobs() (running []*job) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, j := range w.jobs {
		if !j.done {
			running = append(running, j)
		}
	}
	return running
}

func (w *world) cancelJob() {
	if running := w.runningJobs(); len(running) > 0 {
		pick(w.random, running...).cancel(w)
	}
}

func (j *job) cancel(w *world) {
	w.Tell("cancel", j.calls[0].id)
	w.mu.Lock()
	if now := time.Now(); j.givenUp.IsZero() || now.Before(j.givenUp) {
		j.givenUp = now
	}
	w.mu.Unlock()
	j.stop()
}
