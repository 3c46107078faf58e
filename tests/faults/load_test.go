//go:build linux

package faults

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"regexp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/oncrpc"
)

const (
	callers       = 4 // goroutines that make blocking calls
	pipelineDepth = 4
	// lateness is how long after its deadline a call may return on a busy,
	// emulated machine.
	lateness = 10 * time.Second
)

// load keeps calls of every shape in flight on a client.
type load struct {
	journal  *journal
	client   oncrpc.Client
	deadline time.Duration
	arena    *frwr.Arena
	stopping atomic.Bool
	running  sync.WaitGroup

	mu       sync.Mutex
	failures map[string]int // by text
	latest   time.Duration  // that a call returned after its deadline
}

func newLoad(j *journal, client oncrpc.Client, deadline time.Duration) *load {
	return &load{journal: j, client: client, deadline: deadline, arena: frwr.NewArena(), failures: map[string]int{}}
}

func (l *load) start() *load {
	for lane := range callers {
		l.running.Go(func() { l.callInTurn(lane) })
	}
	l.running.Go(l.callInBatches)
	return l
}

// stop lets the calls in flight end.
func (l *load) stop() error {
	l.stopping.Store(true)
	l.running.Wait()
	return l.arena.Close()
}

func (l *load) goesOn() bool {
	return !l.stopping.Load() && int(l.journal.lastID.Load()) < len(l.journal.calls)/2
}

// callInTurn lets one call's buffers rest while it makes the other, which gives
// a stray write the time to land.
func (l *load) callInTurn(lane int) {
	pair := [2]*call{l.newCall(lane), l.newCall(lane)}
	for turn := 0; l.goesOn(); turn++ {
		pair[turn%2].make()
	}
	pair[0].checkUntouched()
	pair[1].checkUntouched()
}

func (l *load) callInBatches() {
	pipeline, batch, done := l.client.Pipeline(), make([]*oncrpc.Call, pipelineDepth), make([]*oncrpc.Call, pipelineDepth)
	for lane := range batch {
		batch[lane] = &l.newCall(lane).Call
	}
	for l.goesOn() {
		for _, c := range batch {
			c.Tag.(*call).begin()
		}
		ctx, cancel := context.WithTimeout(context.Background(), l.deadline)
		pipeline.Start(batch...)
		for left := len(batch); left > 0; {
			n, err := pipeline.Wait(ctx, done)
			if err != nil {
				pipeline.Cancel(err)
			}
			for _, c := range done[:n] {
				c.Tag.(*call).end()
			}
			left -= n
		}
		cancel()
	}
}

// call is a call that knows its answer. Between its uses, its buffers hold
// poison: a peer that still reads them gets wrong bytes, and one that still
// writes leaves a mark.
type call struct {
	oncrpc.Call
	load        *load
	arg, result []byte

	id    uint32
	shape int
	size  sizes
	due   time.Time
}

var poison = bytes.Repeat([]byte{0xdb}, maxBulk)

// newCall gives even lanes arena buffers, and odd ones ordinary memory.
func (l *load) newCall(lane int) *call {
	c := &call{load: l, Call: oncrpc.Call{Program: program, Version: 1, Procedure: procedure}}
	c.Tag, c.arg, c.result = c, make([]byte, maxBulk), make([]byte, maxBulk)
	if lane%2 == 0 {
		c.arg, c.result = l.arena.Alloc(maxBulk), l.arena.Alloc(maxBulk)
	}
	copy(c.arg, poison)
	copy(c.result, poison)
	return c
}

func (c *call) checkUntouched() {
	if !bytes.Equal(c.result, poison) {
		c.load.journal.complain("call %d: its buffer changed outside of its bounds, or after it had returned", c.id)
		copy(c.result, poison)
	}
}

func (c *call) make() {
	c.begin()
	ctx, cancel := context.WithDeadline(context.Background(), c.due)
	defer cancel()
	_ = c.load.client.Call(ctx, &c.Call)
	c.end()
}

func (c *call) begin() {
	c.checkUntouched()
	j := c.load.journal
	c.id = j.lastID.Add(1)
	random := rand.New(rand.NewPCG(uint64(c.id), 0))
	c.shape, c.Idempotent = int(c.id)%len(shapes), random.IntN(2) == 0
	j.calls[c.id].safe.Store(c.Idempotent)
	c.Args.Reset()
	c.Args.Uint32(c.id)
	for part, most := range shapes[c.shape].most {
		c.size[part] = most - random.IntN(most/2+1)
		c.Args.Uint32(uint32(c.size[part]))
	}
	c.Args.Opaque(c.content(plainArg))
	c.Args.Bulk(append(c.arg[:0], c.content(bulkArg)...))
	c.Buffers = append(c.Buffers[:0], c.result[:c.size[bulkResult]])
	const framing = 16
	c.MaxResults, c.due = c.size[plainResult]+framing, time.Now().Add(c.load.deadline)
}

func (c *call) content(part int) []byte { return content(c.id, part, c.size[part]) }

func (c *call) end() {
	j := c.load.journal
	copy(c.arg, poison[:c.size[bulkArg]])
	switch {
	case c.Err != nil:
		c.load.judge(c)
	case bytes.Equal(c.Results.Opaque(), c.content(plainResult)) && bytes.Equal(c.Results.Bulk(), c.content(bulkResult)) &&
		c.Results.Err() == nil && len(c.Results.Rest()) == 0:
		j.calls[c.id].outcome.Store(toldSuccess)
		j.succeeded[c.shape].Add(1)
	default:
		j.complain("call %d (%s, %v) succeeded with wrong bytes", c.id, shapes[c.shape].name, c.size)
	}
	copy(c.result, poison[:c.size[bulkResult]])
}

var varying = regexp.MustCompile(`(queue pair |\d:)\d+`)

// plainText leaves out the numbers of queue pairs and ports.
func plainText(err error) string { return varying.ReplaceAllString(err.Error(), "${1}N") }

// judge allows two failures: the deadline, and the unknown outcome of a call
// that may not be sent again.
func (l *load) judge(c *call) {
	j, late := l.journal, time.Since(c.due)
	unknown := errors.Is(c.Err, oncrpc.ErrOutcomeUnknown)
	if j.calls[c.id].outcome.Store(toldNeverSent); unknown {
		j.calls[c.id].outcome.Store(toldUnknown)
	}
	switch {
	case late > lateness:
		j.complain("call %d returned %v after its deadline: %v", c.id, late, c.Err)
	case errors.Is(c.Err, context.DeadlineExceeded):
		j.expired.Add(1)
	case unknown && !c.Idempotent:
		j.unknown.Add(1)
	default:
		j.complain("call %d (%s, safe: %t) should have waited for a connection: %v", c.id, shapes[c.shape].name, c.Idempotent, c.Err)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.failures[plainText(c.Err)]++
	l.latest = max(l.latest, late)
}
