package uverbs_test

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"strconv"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// Random calls, valid or not, run against closes from other goroutines. Each
// must return nil or a known error; the leak check follows.
func TestRandomCallsAndCloses(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, on *rdmatest.Device) {
		seeds := uint64(12)
		if on.Simulated && !testing.Short() {
			seeds = 200
		}
		var calls, successes int
		for seed := range seeds {
			t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
				m := &monkey{rig: newRig(t, on), random: rand.New(rand.NewPCG(seed, 0))}
				m.play(250)
				calls, successes = calls+m.calls, successes+m.successes
			})
		}
		if successes < calls/5 || successes > calls*9/10 {
			t.Errorf("%d of %d calls succeeded, so the test explores little", successes, calls)
		}
	})
}

var expectedErrors = []error{
	uverbs.ErrClosed, uverbs.ErrBusy, uverbs.ErrWrongState, uverbs.ErrQueueFull, uverbs.ErrInvalidRequest,
	uverbs.ErrInvalidArgument, uverbs.ErrOverrun, uverbs.ErrUnsupported, uverbs.ErrLockedMemory, context.Canceled,
}

// monkey keeps every object that it has made, closed or not.
type monkey struct {
	*rig
	random           *rand.Rand
	calls, successes int
	// owner is the Locker of every completion queue. Closes do not take it.
	owner      sync.Mutex
	background sync.WaitGroup

	all  []io.Closer
	pds  []*uverbs.PD
	cqs  []*uverbs.CQ
	srqs []*uverbs.SRQ
	qps  []*uverbs.QP
	mrs  []*uverbs.MR
	ahs  []*uverbs.AH
}

// pick favours the latest, which are the likeliest to be open.
func pick[T any](m *monkey, from []T) T {
	return from[max(m.random.IntN(len(from)), m.random.IntN(len(from)))]
}

func keep[T io.Closer](m *monkey, list *[]T) func(T, error) error {
	return func(object T, err error) error {
		if err == nil {
			*list, m.all = append(*list, object), append(m.all, object)
		}
		return err
	}
}

func (m *monkey) expect(err error) {
	for _, expected := range expectedErrors {
		if errors.Is(err, expected) {
			return
		}
	}
	if err != nil {
		m.Errorf("an error of no known kind: %v", err)
	}
}

func (m *monkey) play(steps int) {
	moves := []func() error{m.allocPD, m.createCQ, m.register, m.createSRQ, m.createPair, m.createAH}
	for _, maker := range moves {
		m.ok(maker())
	}
	moves = append(moves, m.allocMW, m.createPair, m.post, m.post, m.post, m.post, m.receive, m.receive, m.poll, m.poll,
		m.modify, m.closeOne, m.waitInBackground, m.closeInBackground)
	deviceEnds := m.random.IntN(3 * steps)
	m.owner.Lock()
	for step := range steps {
		err := moves[m.random.IntN(len(moves))]()
		if m.calls++; err == nil {
			m.successes++
		}
		m.expect(err)
		if step == deviceEnds {
			m.background.Go(func() { m.expect(m.device.Close()) })
		}
		m.owner.Unlock()
		m.owner.Lock()
	}
	m.owner.Unlock()
	m.random.Shuffle(len(m.all), func(i, j int) { m.all[i], m.all[j] = m.all[j], m.all[i] })
	for _, object := range m.all {
		m.expect(object.Close())
	}
	m.expect(m.device.Close())
	m.background.Wait()
}

func (m *monkey) allocPD() error { return keep(m, &m.pds)(m.device.AllocPD()) }
func (m *monkey) allocMW() error { return keep(m, new([]*uverbs.MW))(pick(m, m.pds).AllocMW()) }

func (m *monkey) createCQ() error {
	return keep(m, &m.cqs)(m.device.CreateCQ(uverbs.CQConfig{Polling: pick(m, []uverbs.Polling{uverbs.Sleep, uverbs.Adaptive}), Locker: &m.owner}))
}

func (m *monkey) register() error {
	return keep(m, &m.mrs)(pick(m, m.pds).Register(make([]byte, 64+m.random.IntN(5000)), uverbs.Access(m.random.IntN(32))))
}

func (m *monkey) createSRQ() error {
	return keep(m, &m.srqs)(pick(m, m.pds).CreateSRQ(uverbs.SRQConfig{Depth: m.random.IntN(9)}))
}

func (m *monkey) createAH() error {
	qp := pick(m, m.qps)
	path, err := qp.PathTo(uverbs.Endpoint{GID: m.on.Addr})
	if err != nil {
		return err
	}
	return keep(m, &m.ahs)(qp.PD().CreateAH(path))
}

func (m *monkey) createPair() error {
	config := uverbs.QPConfig{Type: uverbs.QPType(m.random.IntN(3)), SendDepth: 4, RecvDepth: 4, MaxInline: 32}
	var ends [2]uverbs.Endpoint
	for i := range ends {
		config.SendCQ, config.RecvCQ, config.SRQ = pick(m, m.cqs), pick(m, m.cqs), nil
		if config.Type != uverbs.UC && m.random.IntN(4) == 0 {
			config.SRQ = pick(m, m.srqs)
		}
		err := keep(m, &m.qps)(pick(m, m.pds).CreateQP(config))
		if err == nil {
			ends[i], err = m.qps[len(m.qps)-1].Init(&uverbs.InitConfig{Source: m.on.Addr, Access: remote, QKey: qkey})
		}
		if err != nil {
			return err
		}
	}
	if pair := m.qps[len(m.qps)-2:]; config.Type != uverbs.UD {
		return errors.Join(pair[0].Connect(ends[1]), pair[1].Connect(ends[0]))
	}
	return nil
}

func (m *monkey) list(length int) []uverbs.SGE {
	mr := pick(m, m.mrs)
	return []uverbs.SGE{mr.SGE(mr.Bytes()[:length])}
}

// Invalidations are left out: one that found no binding would crash rxe.
var randomOps = []uverbs.Opcode{
	uverbs.OpRecv, uverbs.OpBind, uverbs.OpCompareSwap, uverbs.OpFetchAdd, uverbs.OpRead, uverbs.OpWriteImm, uverbs.OpWrite, uverbs.OpSendImm, uverbs.OpSend,
}

func (m *monkey) post() error {
	requests := make([]uverbs.SendWR, m.random.IntN(6))
	for i := range requests {
		target := pick(m, m.mrs)
		requests[i] = uverbs.SendWR{
			Op: pick(m, randomOps), Flags: uverbs.SendFlags(m.random.IntN(8)), SGEs: m.list(8), RemoteAddr: target.Addr(), RKey: target.RKey(),
			To: pick(m, m.ahs).Destination(pick(m, m.qps).Num(), qkey),
		}
	}
	return errorOf(pick(m, m.qps).PostSend(requests))
}

func (m *monkey) receive() error {
	requests := []uverbs.RecvWR{{SGEs: m.list(64)}, {SGEs: m.list(64)}}
	if m.random.IntN(4) == 0 {
		srq := pick(m, m.srqs)
		return errors.Join(errorOf(srq.PostRecv(requests)), srq.SetLimit(m.random.IntN(3)))
	}
	return errorOf(pick(m, m.qps).PostRecv(requests))
}

func (m *monkey) poll() error {
	cq := pick(m, m.cqs)
	if m.random.IntN(4) == 0 {
		return cq.Arm(m.random.IntN(2) == 0)
	}
	return errorOf(cq.Poll(make([]uverbs.Completion, m.random.IntN(4))))
}

func (m *monkey) modify() error {
	qp := pick(m, m.qps)
	state := pick(m, []uverbs.QPState{uverbs.StateReset, uverbs.StateRTR, uverbs.StateRTS, uverbs.StateError})
	return errors.Join(qp.Modify(uverbs.QPAttr{State: state}, uverbs.AttrState), errorOf(qp.Query()))
}

func (m *monkey) closeOne() error { return m.all[m.random.IntN(len(m.all))].Close() }

func (m *monkey) closeInBackground() error {
	object, qp, cq := m.all[m.random.IntN(len(m.all))], pick(m, m.qps), pick(m, m.cqs)
	m.background.Go(func() {
		m.expect(object.Close())
		m.expect(qp.Fail())
		cq.Wake()
	})
	return nil
}

// Only the closing of its queue ends this.
func (m *monkey) waitInBackground() error {
	cq := pick(m, m.cqs)
	m.background.Go(func() {
		m.owner.Lock()
		defer m.owner.Unlock()
		var err error
		for err == nil {
			_, err = cq.Wait(m.ctx, make([]uverbs.Completion, 2))
		}
		m.expect(err)
	})
	return nil
}
