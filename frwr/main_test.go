package frwr_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.WithMLX5()) }

const (
	sendDepth = 16
	readWrite = uverbs.RemoteRead | uverbs.RemoteWrite
)

// side is a queue pair with a domain and a completion queue of its own.
type side struct {
	domain *frwr.Domain
	cq     *uverbs.CQ
	qp     *uverbs.QP
}

// rig is a pool, and a peer to try its keys.
type rig struct {
	t     testing.TB
	ctx   context.Context
	arena *frwr.Arena
	pool  *frwr.Pool
	side
	peer side
}

func openDevice(t testing.TB, d *rdmatest.Device) *uverbs.Device {
	device, err := uverbs.Open(d.Name)
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, device.Close()) })
	return device
}

func newDomain(t testing.TB, device *uverbs.Device, config *frwr.DomainConfig) *frwr.Domain {
	domain, err := frwr.NewDomain(device, config)
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, domain.Close()) })
	return domain
}

func newSide(t testing.TB, device *uverbs.Device, d *rdmatest.Device) (s side, self uverbs.Endpoint) {
	var err error
	s.domain = newDomain(t, device, nil)
	s.cq, err = device.CreateCQ(uverbs.CQConfig{Depth: 256})
	must.OK(t, err)
	s.qp, err = s.domain.PD().CreateQP(uverbs.QPConfig{SendCQ: s.cq, RecvCQ: s.cq, SendDepth: sendDepth, RecvDepth: 4, SendSGEs: 1, RecvSGEs: 1})
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, errors.Join(s.qp.Close(), s.cq.Close())) })
	self, err = s.qp.Init(&uverbs.InitConfig{Peer: d.Addr, Access: readWrite})
	must.OK(t, err)
	return s, self
}

func newRig(t testing.TB, d *rdmatest.Device, config frwr.PoolConfig) *rig {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	t.Cleanup(cancel)
	r := &rig{t: t, ctx: ctx, arena: frwr.NewArena()}
	t.Cleanup(func() { must.OK(t, r.arena.Close()) })
	device := openDevice(t, d)
	var near, far uverbs.Endpoint
	r.side, near = newSide(t, device, d)
	r.peer, far = newSide(t, device, d)
	must.OK(t, errors.Join(r.qp.Connect(far), r.peer.qp.Connect(near)))
	var err error
	r.pool, err = frwr.NewPool(r.domain, r.qp, &config)
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, r.pool.Close()) })
	return r
}

func (r *rig) next(s side) *uverbs.Completion {
	r.t.Helper()
	completions := make([]uverbs.Completion, 1)
	_, err := s.cq.Wait(r.ctx, completions)
	must.OK(r.t, err)
	return &completions[0]
}

// barrier stands for the message that would tell the peer of a key.
var barrier = []uverbs.SendWR{{Op: uverbs.OpWrite, Flags: uverbs.Signaled}}

func (r *rig) stage(buffer []byte) *frwr.Region {
	r.t.Helper()
	regions, err := r.pool.Expose(nil, frwr.Buffer{Data: buffer, Access: readWrite})
	must.OK(r.t, err)
	return regions[0]
}

func (r *rig) publish() {
	r.t.Helper()
	_, err := r.pool.Post(barrier)
	must.OK(r.t, err)
	must.OK(r.t, r.next(r.side).Err())
}

func (r *rig) expose(buffer []byte) *frwr.Region {
	r.t.Helper()
	region := r.stage(buffer)
	r.publish()
	return region
}

func (r *rig) revoke(region *frwr.Region) {
	r.t.Helper()
	revoked, err := r.pool.Revoke(region)
	if must.OK(r.t, err); revoked {
		return
	}
	_, err = r.pool.Post(nil)
	must.OK(r.t, err)
	ended, err := r.pool.Complete(r.next(r.side))
	if must.OK(r.t, err); ended != region {
		r.t.Fatal("the completion ended another region")
	}
}

// try has the peer read or write under a key.
func (r *rig) try(op uverbs.Opcode, key uint32, address uint64, data []byte) error {
	r.t.Helper()
	request := uverbs.SendWR{Op: op, Flags: uverbs.Signaled, RKey: key, RemoteAddr: address}
	if len(data) > 0 {
		mr, err := r.peer.domain.PD().Register(data, uverbs.LocalWrite)
		must.OK(r.t, err)
		defer func() { must.OK(r.t, mr.Close()) }()
		request.SGEs = []uverbs.SGE{mr.SGE(data)}
	}
	_, err := r.peer.qp.PostSend([]uverbs.SendWR{request})
	must.OK(r.t, err)
	return r.next(r.peer).Err()
}

// eachStrategy is the one suite for both strategies, on both devices.
func eachStrategy(t *testing.T, test func(t *testing.T, r *rig)) {
	for _, strategy := range []frwr.Strategy{frwr.Windows, frwr.PerCall} {
		t.Run(strategy.String(), func(t *testing.T) {
			rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) { test(t, newRig(t, d, frwr.PoolConfig{Strategy: strategy})) })
		})
	}
}
