package explore

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testhook"
	"github.com/verbena-rdma/verbena/internal/testing/seeds"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

const deviceName = "mlx5_0"

// world is one seed's host, server and clients.
type world struct {
	plan
	*seeds.Story
	random *rand.Rand // only for the goroutine that plays the schedule
	kernel *sim.Kernel
	arena  *frwr.Arena
	cache  *frwr.Arena // for results that handlers own
	faults injector
	// busy counts goroutines that are inside the library and must come back.
	busy atomic.Int32
	// handlers counts those that run, and deferred the functions that replies have yet to call.
	handlers, deferred atomic.Int32

	mu      sync.Mutex
	server  *rpcrdma.Server   // nil while there is none
	clients []*client         // with nil where there is none
	dialled []*rpcrdma.Client // with those that have closed
	jobs    []*job
	calls   []*call // by identifier
}

// client is a place for a Client, which is nil while it dials.
type client struct {
	*rpcrdma.Client
	closed bool
}

func newWorld(p plan, story *seeds.Story) *world {
	w := &world{
		plan: p, Story: story, random: rand.New(rand.NewPCG(p.seed, 1)), kernel: sim.New(&p.host),
		arena: frwr.NewArena(), cache: frwr.NewArena(), clients: make([]*client, p.clients),
	}
	w.faults.attach(w)
	return w
}

func (w *world) play() {
	defer sys.Use(w.kernel)()
	testhook.NoControl.Store(w.foreign)
	defer testhook.NoControl.Store(false)
	if w.stepped {
		w.kernel.Pause()
	}
	w.listen()
	for place := range w.clients {
		w.dial(place)
		w.rest()
	}
	for range w.actions {
		if w.Failed() {
			break
		}
		w.act()
		w.rest()
	}
	w.heal()
	w.checkReconnects()
	w.probe()
	w.checkLeftovers()
	w.closeAll()
	w.audit()
	// A stopped timer stays in its bubble until it is due, and would keep the world alive.
	w.sleep(time.Hour)
}

// rest waits until no goroutine can go on, and then looks at the adapter.
func (w *world) rest() {
	synctest.Wait()
	w.checkExposures()
	w.checkViolations()
}

func (w *world) sleep(d time.Duration) {
	time.Sleep(d)
	w.rest()
}

func (w *world) spawn(task func()) {
	w.busy.Add(1)
	go func() {
		defer w.busy.Add(-1)
		task()
	}()
}

// settle lets time pass until no goroutine is busy, and tells whether none is.
func (w *world) settle(limit time.Duration) bool {
	w.rest()
	for step := time.Millisecond + 1; w.busy.Load() > 0 && limit > 0; step *= 2 {
		w.sleep(step)
		limit -= step
	}
	return w.busy.Load() == 0
}

func (w *world) trace(side string) func(rpcrdma.Event) {
	if !w.traced {
		return nil
	}
	return func(e rpcrdma.Event) { w.Tell("event "+e.Kind.String(), side, e.Err) }
}

// listen starts a server if there is none.
func (w *world) listen() {
	w.mu.Lock()
	running := w.server != nil
	w.mu.Unlock()
	if running {
		return
	}
	address := w.address
	if w.wildcard {
		address = ":20049"
	}
	config := w.limits
	config.Polling, config.Credits, config.InlineSize, config.Trace = uverbs.Sleep, w.serverCredits, w.serverInline, w.trace("server")
	server, err := rpcrdma.Listen(context.Background(), address, w.newService(&config), &config)
	if w.Tell("listen", err); err != nil {
		return
	}
	w.mu.Lock()
	w.server = server
	w.mu.Unlock()
	go func() {
		if err := server.Serve(); !errors.Is(err, oncrpc.ErrServerClosed) {
			w.Tell("listener lost", err)
			w.stopServer(server, 0)
		}
	}()
}

// stopServer closes a server, after a Shutdown of up to grace.
func (w *world) stopServer(server *rpcrdma.Server, grace time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if server == nil || server != w.server {
		return
	}
	w.server = nil
	w.spawn(func() {
		if grace > 0 {
			ctx, cancel := context.WithTimeout(context.Background(), grace)
			defer cancel()
			err := server.Shutdown(ctx)
			if w.Tell("shut down", err); err != nil && grace == waitLimit && w.independent() {
				w.Fail("Shutdown failed, and nothing had gone wrong: %v", err)
			}
		}
		w.Tell("server closed", server.Close())
	})
}

// waitLimit is more than a Shutdown needs.
const waitLimit = 3 * time.Minute

// replaceServer starts a new server while the old one finishes its calls.
func (w *world) replaceServer() {
	w.stopServer(w.currentServer(), waitLimit)
	w.rest()
	w.listen()
}

func (w *world) currentServer() *rpcrdma.Server {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.server
}

// dial fills a place that has no client.
func (w *world) dial(place int) {
	c := new(client)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.clients[place] != nil {
		return
	}
	w.clients[place] = c
	w.spawn(func() {
		dialled, err := rpcrdma.Dial(context.Background(), w.address, &rpcrdma.ClientConfig{
			Polling: uverbs.Sleep, Strategy: w.strategy, Credits: w.clientCredits, InlineSize: w.clientInline,
			CancelGrace: cancelGrace, Callbacks: w.callbacks(), Trace: w.trace("client"),
		})
		w.Tell("dial", place, err)
		w.mu.Lock()
		defer w.mu.Unlock()
		if c.Client = dialled; err != nil {
			w.clients[place] = nil
		} else {
			w.dialled = append(w.dialled, dialled)
		}
	})
}

// ready returns the client in a place, if it has dialled.
func (w *world) ready(place int) *client {
	w.mu.Lock()
	defer w.mu.Unlock()
	if c := w.clients[place]; c != nil && c.Client != nil {
		return c
	}
	return nil
}

func (w *world) closeClient(place int) {
	c := w.ready(place)
	if c == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	c.closed, w.clients[place] = true, nil
	w.spawn(func() {
		began := time.Now()
		w.Tell("client closed", place, c.Close())
		if took := time.Since(began); took > prompt {
			w.Fail("closing client %d took %v", place, took)
		}
	})
}
