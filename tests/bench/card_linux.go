package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/nfs4"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
	"github.com/verbena-rdma/verbena/uverbs"
)

func init() {
	register(suite{
		name: "card",
		about: "what each call makes the client's adapter do, under Linux's mlx5 driver on the software card. The server is nfsd.\n" +
			"Depth 16 is 16 goroutines or threads. The kernel's client reads with O_DIRECT, and has statfs in place of NULL.",
		rounds: 1,
		guest:  guest.MLX5,
		run:    runCard,
	})
}

// cardCounts are for each call.
type cardCounts struct{ doorbells, bursts, fetched, completions, interrupts, syscalls float64 }

// cardWork connects, and has measure count its calls.
type cardWork func(measure func(calls int, work func() error) error) error

// count looks at the queue pair that dialled, which is the first of the connected ones that are new.
func (w cardWork) count() (each cardCounts, err error) {
	ctx := context.Background()
	old, err := guest.CardCounts(ctx)
	if err != nil {
		return each, err
	}
	err = w(func(calls int, work func() error) error {
		before, errBefore := guest.CardCounts(ctx)
		kernel, err := countKernel(func() (float64, error) { return 0, work() }, float64(calls))
		after, errAfter := guest.CardCounts(ctx)
		slices.SortFunc(after, func(a, b connectx.QPCounts) int { return cmp.Compare(a.QP, b.QP) })
		for _, now := range after {
			was, _ := countsOf(before, now.QP)
			if _, known := countsOf(old, now.QP); !known && now.Doorbells-was.Doorbells > 2 {
				per := func(now, was uint64) float64 { return float64(now-was) / float64(calls) }
				each = cardCounts{
					per(now.Doorbells, was.Doorbells), per(now.BlueFlameBursts, was.BlueFlameBursts), per(now.SendEntryBytes, was.SendEntryBytes),
					per(now.Completions, was.Completions), per(now.Interrupts, was.Interrupts), kernel.syscalls,
				}
				break
			}
		}
		return errors.Join(errBefore, err, errAfter)
	})
	return each, err
}

func countsOf(all []connectx.QPCounts, qp uint32) (connectx.QPCounts, bool) {
	if i := slices.IndexFunc(all, func(c connectx.QPCounts) bool { return c.QP == qp }); i >= 0 {
		return all[i], true
	}
	return connectx.QPCounts{}, false
}

// cardLoad is reads of one size, or NULL calls.
type cardLoad struct {
	size, depth int
	polling     uverbs.Polling
}

func (l cardLoad) String() string {
	name := fmt.Sprint(l.size>>10, " KiB")
	if l.size == 0 {
		name = "NULL"
	}
	if l.polling == uverbs.Spin {
		name += " spin"
	}
	return fmt.Sprint(name, " x", l.depth)
}

func (l cardLoad) calls() int {
	if l.size >= 1<<20 || l.polling == uverbs.Spin {
		return 160
	}
	return 1600
}

// run makes the calls twice, and measures the second time.
func (l cardLoad) run(measure func(int, func() error) error, call func(buffer []byte) error) error {
	arena := frwr.NewArena()
	defer arena.Close()
	buffers := make([][]byte, l.depth)
	for i := range buffers {
		buffers[i] = arena.Alloc(l.size)
	}
	work := func() error {
		var running sync.WaitGroup
		errs := make([]error, l.depth)
		for i := range l.depth {
			running.Go(func() {
				for n := 0; n < l.calls()/l.depth && errs[i] == nil; n++ {
					errs[i] = call(buffers[i])
				}
			})
		}
		running.Wait()
		return errors.Join(errs...)
	}
	return errors.Join(work(), measure(l.calls(), work))
}

func (l cardLoad) ours(measure func(int, func() error) error) error {
	ctx := context.Background()
	client, err := nfs4.Dial(ctx, guestHost, &nfs4.Config{RDMA: rpcrdma.ClientConfig{Polling: l.polling}})
	if err != nil {
		return err
	}
	defer client.Close()
	file, err := client.FS(ctx).OpenFile("file", os.O_RDONLY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	return l.run(measure, func(buffer []byte) error {
		if l.size == 0 {
			return client.Transport().Call(ctx, &oncrpc.Call{Program: 100003, Version: 4, Idempotent: true})
		}
		_, err := file.ReadAt(buffer, 0)
		return err
	})
}

func (l cardLoad) kernel(measure func(int, func() error) error) (err error) {
	r := nfsRig{mount: "/run/bench-mount"}
	if err := errors.Join(os.MkdirAll(r.mount, 0o755), r.remount()); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, syscall.Unmount(r.mount, 0)) }()
	file, err := os.OpenFile(r.mount+"/file", os.O_RDONLY|syscall.O_DIRECT, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	return l.run(measure, func(buffer []byte) error {
		if l.size == 0 {
			return syscall.Fstatfs(int(file.Fd()), new(syscall.Statfs_t))
		}
		_, err := file.ReadAt(buffer, 0)
		return err
	})
}

// perftest has RDMA Reads of the size, or small Writes in place of NULL.
func (l cardLoad) perftest(measure func(int, func() error) error) error {
	test := verbsTest{op: "read", kind: "bw", size: l.size, depth: l.depth, count: l.calls()}
	if l.size == 0 {
		test.op, test.size = "write", 64
	}
	return measure(test.count, func() error {
		_, err := test.tryPerftest()
		return err
	})
}

func runCard(compare func(comparison) error) error {
	if err := os.WriteFile(guest.Export+"/file", make([]byte, 1<<20), 0o644); err != nil {
		return err
	}
	loads := []cardLoad{{depth: 1, polling: uverbs.Spin}}
	for _, size := range []int{0, 4 << 10, 1 << 20} {
		loads = append(loads, cardLoad{size: size, depth: 1}, cardLoad{size: size, depth: 16})
	}
	for _, l := range loads {
		if err := l.compare(compare); err != nil {
			return err
		}
	}
	return nil
}

func (l cardLoad) compare(compare func(comparison) error) error {
	ours, kernel, perftest := sync.OnceValues(cardWork(l.ours).count), sync.OnceValues(cardWork(l.kernel).count), sync.OnceValues(cardWork(l.perftest).count)
	same, half := 1.0, 2.0
	if l.size == 0 {
		same, half = 0, 0
	} else if l.depth == 1 {
		half = 1
	}
	for _, row := range []struct {
		name string
		of   func(cardCounts) float64
		goal float64
	}{
		{"doorbells", func(c cardCounts) float64 { return c.doorbells }, half},
		{"not BlueFlame", func(c cardCounts) float64 { return c.doorbells - c.bursts }, 0},
		{"bytes fetched", func(c cardCounts) float64 { return c.fetched }, 0},
		{"completions", func(c cardCounts) float64 { return c.completions }, same},
		{"interrupts", func(c cardCounts) float64 { return c.interrupts }, half},
		{"system calls", func(c cardCounts) float64 { return c.syscalls }, 0},
	} {
		pick := func(count func() (cardCounts, error)) measurement {
			return func() (float64, error) {
				counts, err := count()
				return row.of(counts), err
			}
		}
		if err := compare(comparison{name: fmt.Sprint(l, ", ", row.name), unit: "each", ours: pick(ours), peers: []peer{
			{"Linux's client", pick(kernel), row.goal}, {"perftest", pick(perftest), 0}}}); err != nil {
			return err
		}
	}
	return nil
}
