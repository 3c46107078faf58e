package rdmanet_test

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"io"
	"math/bits"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/seeds"
	"github.com/verbena-rdma/verbena/rdmanet"
	"github.com/verbena-rdma/verbena/uverbs"
)

var seedCount = flag.Uint64("seeds", 1000, "how many seeds TestSeeds runs")

// pattern is what every stream carries, each from an offset of its own.
var pattern = noise(0, 2<<20)

type plan struct {
	Seed uint64
	// Cuts may end the connection. Without them there are only delays and repeated completions.
	Cuts, EarlyClose bool
	MaxBuffer        int
}

// stream is one direction, with what its two ends have seen.
type stream struct {
	story    *seeds.Story
	from, to *rdmanet.Conn
	data     []byte

	written, read     int
	writeErr, readErr error
}

func TestSeeds(t *testing.T) {
	count := *seedCount
	if testing.Short() {
		count /= 10
	}
	totals := seeds.Each(t, 1, count, func(t *testing.T, seed uint64) *seeds.Story {
		random := rand.New(rand.NewPCG(seed, 0))
		p := plan{Seed: seed, Cuts: random.IntN(2) == 0, EarlyClose: random.IntN(3) == 0, MaxBuffer: 64 << 10 << random.IntN(5)}
		return seeds.Bubble(t, "./rdmanet", seed, p, func(story *seeds.Story) { play(story, p, random) })
	})
	t.Log(totals)
	for _, kind := range []string{"whole", "cut", "read deadline", "write deadline", "early close", "delay", "repeat"} {
		if totals[seeds.Run] > 0 && totals[kind] == 0 {
			t.Errorf("no seed had a %q", kind)
		}
	}
}

func play(story *seeds.Story, p plan, random *rand.Rand) {
	kernel := sim.New(nil)
	defer sys.Use(kernel)()
	config := &rdmanet.Config{Polling: uverbs.Sleep, MaxBuffer: p.MaxBuffer}
	l := must.Value(rdmanet.Listen(context.Background(), "192.0.2.1:7471", config))
	a := must.Value(rdmanet.Dial(context.Background(), "192.0.2.1:7471", config)).(*rdmanet.Conn)
	b := must.Value(l.Accept()).(*rdmanet.Conn)
	must.Succeed(l.Close())

	child := func() *rand.Rand { return rand.New(rand.NewPCG(random.Uint64(), 0)) }
	kernel.OnWork(harm(story, kernel, child(), p.Cuts))
	streams := []*stream{{story: story, from: a, to: b}, {story: story, from: b, to: a}}
	var running sync.WaitGroup
	for _, s := range streams {
		s.data = pattern[random.IntN(1<<20):][:size(random, 20)]
		writing, reading := child(), child()
		running.Go(func() { s.write(writing) })
		running.Go(func() { s.readAll(reading) })
	}
	var closeErr error
	if p.EarlyClose {
		time.Sleep(pause(random))
		story.Tell("early close")
		closeErr = a.Close()
	}
	running.Wait()
	for i, s := range streams {
		s.judge(p, p.EarlyClose && i == 1)
	}
	if !p.EarlyClose {
		closeErr = a.Close()
	}
	if err := errors.Join(closeErr, b.Close()); err != nil && !p.Cuts {
		story.Fail("Close: %v", err)
	}
	time.Sleep(time.Second) // for the last delay
	if violations := kernel.Violations(); len(violations) > 0 && !p.Cuts {
		story.Fail("the adapter saw %v", violations)
	}
	if err := kernel.Close(); err != nil {
		story.Fail("%v", err)
	}
}

// size is as likely to be small as large.
func size(random *rand.Rand, scale int) int { return random.IntN(1 << random.IntN(scale+1)) }

func pause(random *rand.Rand) time.Duration {
	return time.Duration(size(random, 16)) * time.Microsecond
}

// harm is called under the adapter's lock.
func harm(story *seeds.Story, kernel *sim.Kernel, random *rand.Rand, cuts bool) func(connectx.Work) connectx.Fault {
	rarity := 10 + size(random, 10)
	return func(w connectx.Work) connectx.Fault {
		if random.IntN(rarity) != 0 {
			return connectx.NoFault
		}
		switch kind := random.IntN(4); {
		case kind == 0 && cuts:
			story.Tell("fault", w.Op, w.QP)
			return []connectx.Fault{connectx.Flush, connectx.FlushApplied, connectx.Fail}[random.IntN(3)]
		case kind == 1:
			story.Tell("repeat", w.Op, w.QP)
			return connectx.Duplicate
		}
		story.Tell("delay", w.Op, w.QP)
		time.AfterFunc(pause(random), kernel.Release)
		if w.Op == connectx.OpReceive || random.IntN(2) == 0 {
			return connectx.HoldCompletion
		}
		return connectx.Hold
	}
}

// prepare may rest before a call, and may give it a deadline.
func prepare(random *rand.Rand, calm int, setDeadline func(time.Time) error) {
	if random.IntN(calm) == 0 {
		time.Sleep(pause(random))
	}
	deadline := time.Time{}
	if random.IntN(4) == 0 {
		deadline = time.Now().Add(pause(random))
	}
	_ = setDeadline(deadline) // the call will see a Close too
}

func (s *stream) write(random *rand.Rand) {
	calm, scale := 1+size(random, 8), max(random.IntN(19), bits.Len(uint(len(s.data)/500)), 2)
	for s.written < len(s.data) && s.writeErr == nil {
		prepare(random, calm, s.from.SetWriteDeadline)
		piece := s.data[s.written:min(len(s.data), s.written+size(random, scale))]
		n, err := s.from.Write(piece)
		s.written += n
		switch {
		case errors.Is(err, os.ErrDeadlineExceeded):
			s.story.Tell("write deadline", n)
		case err == nil && n != len(piece):
			s.story.Fail("a write of %d bytes took %d", len(piece), n)
		default:
			s.writeErr = err
		}
	}
	if s.writeErr == nil {
		s.writeErr = s.from.CloseWrite()
	}
}

func (s *stream) readAll(random *rand.Rand) {
	calm, room := 1+size(random, 8), make([]byte, 1<<17)
	for s.readErr == nil {
		prepare(random, calm, s.to.SetReadDeadline)
		n, err := s.to.Read(room[:size(random, 17)])
		if !bytes.HasPrefix(s.data[s.read:], room[:n]) {
			s.story.Fail("the %d bytes at %d are wrong", n, s.read)
			n = 0
		}
		if s.read += n; errors.Is(err, os.ErrDeadlineExceeded) {
			s.story.Tell("read deadline")
		} else {
			s.readErr = err
		}
	}
}

// judge follows the end of both goroutines. abandoned says that the reader was closed.
func (s *stream) judge(p plan, abandoned bool) {
	s.story.Tell("stream", len(s.data), s.written, s.writeErr, s.read, s.readErr)
	switch {
	case s.read > s.written:
		s.story.Fail("%d bytes were written, and %d read", s.written, s.read)
	case s.readErr == io.EOF && (s.read != s.written || s.written != len(s.data) && !errors.Is(s.writeErr, net.ErrClosed)):
		s.story.Fail("EOF came for a cut stream")
	case s.readErr == io.EOF:
		s.story.Tell("whole")
	case abandoned && errors.Is(s.readErr, net.ErrClosed):
	case p.Cuts && errors.Is(s.readErr, syscall.ECONNRESET) && !errors.Is(s.readErr, rdmanet.ErrProtocol):
		s.story.Tell("cut")
	default:
		s.story.Fail("the reader had no cause to fail")
	}
	if s.writeErr != nil && !p.Cuts && !p.EarlyClose {
		s.story.Fail("the writer had no cause to fail")
	}
}
