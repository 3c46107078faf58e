package mlx5_test

import (
	"net/netip"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
	"github.com/verbena-rdma/verbena/uverbs"
)

const everyRight = uverbs.RemoteRead | uverbs.RemoteWrite | uverbs.RemoteAtomic

// rig is a simulated adapter with a CQ and four pages of registered memory.
type rig struct {
	t      *testing.T
	kernel *sim.Kernel
	device *uverbs.Device
	pd     *uverbs.PD
	cq     *uverbs.CQ
	mr     *uverbs.MR
	addr   netip.Addr
}

func newRig(t *testing.T, config *sim.Config) *rig {
	kernel, host := simtest.Use(t, config)
	device, err := uverbs.Open(host.Name)
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, device.Close()) })
	r := &rig{t: t, kernel: kernel, device: device, addr: host.Addr}
	r.pd, err = device.AllocPD()
	must.OK(t, err)
	r.cq, err = device.CreateCQ(uverbs.CQConfig{})
	must.OK(t, err)
	memory, err := kernel.MapAnonymous(4 * kernel.PageSize())
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, kernel.Unmap(memory)) })
	r.mr, err = r.pd.Register(memory, everyRight|uverbs.WindowBind)
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, r.mr.Close()) })
	return r
}

func (r *rig) createQP(config uverbs.QPConfig) *uverbs.QP {
	r.t.Helper()
	config.SendCQ = r.cq
	qp, err := r.pd.CreateQP(config)
	must.OK(r.t, err)
	return qp
}

// looped returns a queue pair that is connected to itself.
func (r *rig) looped(config uverbs.QPConfig) *uverbs.QP {
	r.t.Helper()
	qp := r.createQP(config)
	self, err := qp.Init(&uverbs.InitConfig{Peer: r.addr, Access: everyRight})
	must.OK(r.t, err)
	if config.Type != uverbs.UD {
		must.OK(r.t, qp.Connect(self))
	}
	return qp
}

func (r *rig) sges(from, length int) []uverbs.SGE {
	return []uverbs.SGE{r.mr.SGE(r.mr.Bytes()[from:][:length])}
}

func (r *rig) post(qp *uverbs.QP, requests ...uverbs.SendWR) {
	r.t.Helper()
	_, err := qp.PostSend(requests)
	must.OK(r.t, err)
}

// poll returns what is ready. The simulated adapter works inside the doorbell.
func (r *rig) poll() []uverbs.Completion {
	r.t.Helper()
	into := make([]uverbs.Completion, r.cq.Depth())
	n, err := r.cq.Poll(into)
	must.OK(r.t, err)
	return into[:n]
}

// expect polls for successes with these IDs, and no more.
func (r *rig) expect(ids ...uint64) {
	r.t.Helper()
	got := r.poll()
	if len(got) != len(ids) {
		r.t.Fatalf("polled %+v, want IDs %v", got, ids)
	}
	for i := range got {
		if must.OK(r.t, got[i].Err()); got[i].ID != ids[i] {
			r.t.Fatalf("polled %+v, want IDs %v", got, ids)
		}
	}
}
