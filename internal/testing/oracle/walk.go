package oracle

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/fakemlx5"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	addressHandles = 24 // one for each rate
	srqDepth       = 15
	srqSGEs        = 3
)

// View is one thing that can be seen after a step. Bytes holds until the next.
type View struct {
	Name  string
	Bytes []byte
}

// Walk takes one library through a scenario. Two libraries that behave alike
// take the same steps.
type Walk struct {
	// Steps counts those taken.
	Steps int
	// Action names the latest step, and Views is what it touched.
	Action string
	Views  []View
	// SharedOrder is the entries of the SRQ that the step has filled. It is no view, since
	// libmlx5 has had our order only since rdma-core 48.
	SharedOrder []uint16
	// Seen counts the cases that the steps have met.
	Seen map[Case]int

	scenario *Scenario
	kernel   *fakemlx5.Kernel
	library  Library
	random   *rand.Rand
	pairs    []*pair
	shared   sharedQueue
	results  []byte
	// dirty is a page of registers to wipe before the next step.
	dirty []byte
	// digest sums up every view so far.
	digest uint32
	err    error
}

// Start opens a library on a new kernel and makes the scenario's queues, which
// counts as a step.
func Start[L Library](scenario *Scenario, open func(sys.Kernel) (L, error)) (*Walk, error) {
	kernel := fakemlx5.New(scenario.Shape)
	library, err := open(kernel)
	if err != nil {
		return nil, errors.Join(err, kernel.Close())
	}
	w := &Walk{
		Action: "start", Seen: map[Case]int{}, scenario: scenario, kernel: kernel, library: library,
		random: rand.New(rand.NewPCG(uint64(crc32.ChecksumIEEE([]byte(scenario.Name))), 0)),
	}
	if w.createQueues(); w.err == nil && scenario.WrapBits != 0 {
		w.nearWraps()
	}
	if w.finishStep(); w.err != nil {
		return nil, errors.Join(w.err, w.Close())
	}
	return w, nil
}

func (w *Walk) createQueues() {
	_, err := w.library.Register(make([]byte, 5000), uverbs.LocalWrite|uverbs.RemoteRead|uverbs.WindowBind)
	w.check(err)
	_, err = w.library.AllocMW()
	w.check(err)
	for i, depth := range w.scenario.CQDepths {
		create := w.library.CreateCQ
		if w.scenario.Shape.Extras && i == 0 {
			create = w.library.CreateTimedCQ
		}
		granted, err := create(depth)
		if !w.check(err) {
			return
		}
		w.note(uint64(granted))
		w.show("new CQ ring", append([]byte(nil), w.kernel.CQs[i].Ring...))
	}
	granted, err := w.library.CreateSRQ(uverbs.SRQConfig{Depth: srqDepth - 2, SGEs: srqSGEs - 1})
	if !w.check(err) {
		return
	}
	w.shared.SRQ = w.kernel.SRQs[0]
	w.note(uint64(granted.Depth), uint64(granted.SGEs))
	for rate := range uint8(addressHandles) {
		path := w.randomPath()
		if rate != 1 { // which the kernel refuses
			path.Rate = rate
		}
		w.check(w.library.CreateAH(path))
	}
	if w.scenario.Shape.Extras {
		w.useExtras()
	}
	w.pairs = make([]*pair, len(w.scenario.QPs))
	for slot := range w.pairs {
		w.createPair(slot)
	}
}

func (w *Walk) useExtras() {
	_, err := w.library.Register(make([]byte, 5000), uverbs.LocalWrite|uverbs.RemoteWrite|uverbs.RelaxedOrdering)
	w.check(err)
	lkey, rkey, err := w.library.RegisterDMABuf(uverbs.DMABuf{FD: 7, Offset: 1<<33 | 0x123, Len: 1<<32 | 5, Addr: 1<<44 | 0x123},
		uverbs.LocalWrite|uverbs.RemoteRead|uverbs.RelaxedOrdering)
	w.check(err)
	w.note(uint64(lkey), uint64(rkey))
	w.check(w.library.Moderate(1, 0x1234, 0x567*time.Microsecond))
	w.check(w.library.Moderate(1, 0, 0))
}

func (w *Walk) randomPath() uverbs.AHAttr {
	r := w.random
	path := uverbs.AHAttr{Port: 1, SL: uint8(r.UintN(16)), LID: uint16(r.Uint32()), PathBits: uint8(r.Uint32())}
	if !w.scenario.Shape.InfiniBand || r.UintN(2) == 0 {
		gid := [16]byte{0x20, 0x01}
		w.fill(gid[8:])
		path.GID, path.GIDIndex, path.HopLimit, path.TrafficClass = netip.AddrFrom16(gid), fakemlx5.GIDIndex, 1+uint8(r.UintN(255)), uint8(r.Uint32())
		// Without a label, each library would pick its own UDP port.
		path.FlowLabel = 1 + r.Uint32N(1<<20-1)
	}
	return path
}

func (w *Walk) createPair(slot int) {
	spec := w.scenario.QPs[slot]
	_, granted, err := w.library.CreateQP(slot, spec)
	if !w.check(err) {
		return
	}
	spec.Sizes = granted
	w.results = fmt.Append(w.results, granted)
	w.pairs[slot] = &pair{slot: slot, spec: spec, QP: w.kernel.QPs[len(w.kernel.QPs)-1]}
	w.connect(w.pairs[slot])
}

func (w *Walk) connect(p *pair) {
	if w.scenario.Shape.Extras {
		offer := w.library.ECE(p.slot)
		w.check(w.library.ProposeECE(p.slot, uverbs.ECE{Vendor: offer.Vendor, Options: w.random.Uint32() * w.random.Uint32N(2)}))
		defer func() { w.results = fmt.Append(w.results, offer, w.library.ECE(p.slot)) }()
	}
	w.check(Connect(w.library, p.slot, p.spec.Type, Peer{Path: w.randomPath(), QPNum: w.random.Uint32N(1 << 24)}))
}

// Step takes the next step.
func (w *Walk) Step() error {
	w.Views, w.results, w.SharedOrder = w.Views[:0], w.results[:0], w.SharedOrder[:0]
	w.Steps++
	clear(w.dirty)
	w.dirty = nil
	p, cq := w.pairs[w.random.IntN(len(w.pairs))], w.random.IntN(len(w.kernel.CQs))
	switch roll := w.random.IntN(1000); {
	case roll < 300:
		w.postSends(p)
	case roll < 450:
		w.postReceives(p)
	case roll < 950:
		w.completeAndPoll(p, cq)
	case roll < 996 || !w.scenario.Churn:
		w.arm(cq)
	default:
		w.restart(p, roll%2 == 0)
	}
	w.finishStep()
	return w.err
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func (w *Walk) finishStep() {
	w.show("results", w.results)
	w.show("commands", w.kernel.TakeLog())
	for _, view := range w.Views {
		w.digest = crc32.Update(w.digest, castagnoli, view.Bytes)
	}
}

// Close closes the library and its kernel.
func (w *Walk) Close() error { return errors.Join(w.library.Close(), w.kernel.Close()) }

func (w *Walk) show(name string, bytes []byte) { w.Views = append(w.Views, View{name, bytes}) }

func (w *Walk) showRegisters(uar []byte) {
	w.show("registers", uar)
	w.dirty = uar
}

func (w *Walk) note(values ...uint64) {
	for _, value := range values {
		w.results = binary.BigEndian.AppendUint64(w.results, value)
	}
}

func (w *Walk) check(err error) (ok bool) {
	w.err = errors.Join(w.err, err)
	return err == nil
}

func (w *Walk) fill(bytes []byte) {
	for len(bytes) > 0 {
		var word [8]byte
		binary.LittleEndian.PutUint64(word[:], w.random.Uint64())
		bytes = bytes[copy(bytes, word[:]):]
	}
}
