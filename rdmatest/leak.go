package rdmatest

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/rdmanl"
)

// settleTime is how long goroutines and the kernel may take to let go.
var settleTime = 20 * time.Second

// holdings is all that a test can leak.
type holdings struct {
	things map[string]string // descriptors and goroutines, each with a description
	counts map[string]int64
}

// checkLeaks fails the test if, after its other cleanups, the process holds
// more than it does now.
func checkLeaks(t testing.TB, kernel sys.Kernel) {
	t.Helper()
	startPoller()
	before, err := take(kernel)
	must(t, err)
	t.Cleanup(func() {
		t.Helper()
		deadline := time.Now().Add(settleTime)
		if t.Failed() {
			// A test that stopped half-way is bound to leak.
			deadline = time.Now().Add(settleTime / 20)
		}
		for pause := time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
			after, err := take(kernel)
			leaks := after.beyond(before)
			if err == nil && len(leaks) == 0 {
				return
			}
			if time.Now().After(deadline) {
				t.Errorf("rdmatest: the test leaked:\n%v", errors.Join(append(leaks, err)...))
				return
			}
			time.Sleep(pause)
		}
	})
	if b, ok := t.(*testing.B); ok {
		b.ResetTimer()
	}
}

// startPoller makes the runtime open the descriptors that it keeps for good.
var startPoller = sync.OnceFunc(func() {
	if r, w, err := os.Pipe(); err == nil {
		_, _ = r.Close(), w.Close()
	}
})

func (h holdings) beyond(before holdings) []error {
	var leaks []error
	for _, key := range slices.Sorted(maps.Keys(h.things)) {
		if _, old := before.things[key]; !old {
			leaks = append(leaks, errors.New(h.things[key]))
		}
	}
	for _, key := range slices.Sorted(maps.Keys(h.counts)) {
		if was, old := before.counts[key]; old && h.counts[key] > was {
			leaks = append(leaks, fmt.Errorf("%s: %d, was %d", key, h.counts[key], was))
		}
	}
	return leaks
}

func take(kernel sys.Kernel) (holdings, error) {
	h := holdings{things: map[string]string{}, counts: map[string]int64{"pinned bytes": kernel.Ledger().Pinned()}}
	h.addGoroutines()
	h.addDescriptors()
	if kernel != sys.Host() {
		return h, nil
	}
	h.addPinnedPages()
	// On a shared machine the kernel's counts include other processes. There,
	// what this one leaks shows as a descriptor or as pinned memory.
	if guest.Inside() {
		return h, h.addKernelObjects()
	}
	return h, nil
}

// lasting matches the goroutines that the standard library starts and keeps,
// or ends in its own time.
var lasting = regexp.MustCompile(`(?m)^created by (os/signal\.|runtime\.|runtime/|testing\.)`)

func (h holdings) addGoroutines() {
	buffer := make([]byte, 1<<16)
	n := runtime.Stack(buffer, true)
	for ; n == len(buffer); n = runtime.Stack(buffer, true) {
		buffer = make([]byte, 4*len(buffer))
	}
	for stack := range strings.SplitSeq(string(buffer[:n]), "\n\n") {
		if id, _, _ := strings.Cut(stack, " ["); !lasting.MatchString(stack) {
			h.things[id] = stack
		}
	}
}

func (h holdings) addDescriptors() {
	const dir = "/proc/self/fd/"
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		// The descriptor that listed the folder has gone by now.
		if target, err := os.Readlink(dir + entry.Name()); err == nil {
			text := "descriptor " + entry.Name() + ": " + target
			h.things[text] = text
		}
	}
}

func (h holdings) addPinnedPages() {
	status, _ := os.ReadFile("/proc/self/status")
	_, rest, _ := strings.Cut(string(status), "VmPin:")
	number, _, _ := strings.Cut(rest, "kB")
	h.counts["KiB pinned, as the kernel counts"], _ = strconv.ParseInt(strings.TrimSpace(number), 10, 64)
}

func (h holdings) addKernelObjects() error {
	defer sys.Use(sys.Host())()
	conn, err := rdmanl.Dial()
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	devices, err := conn.Devices()
	for _, device := range devices {
		counts, countErr := conn.Resources(device.Index)
		if !errors.Is(countErr, rdmanl.ErrNotFound) {
			err = errors.Join(err, countErr)
		}
		for kind, count := range counts {
			h.counts["the kernel's count of "+kind+" on "+device.Name] = int64(count)
		}
	}
	return err
}
