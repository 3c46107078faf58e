package uverbs_test

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/stage"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestConformanceSharedReceives(t *testing.T) {
	conform(t, trial{"two queue pairs", sharedByTwo}, trial{"limit", sharedLimit}, trial{"last receive", lastReceive}, trial{"full", sharedFull})
}

// server draws on one shared queue, for any number of clients.
type server struct {
	*end
	srq *uverbs.SRQ
}

func (r *rig) newServer() server {
	e := r.newEnd(uverbs.QPConfig{})
	return server{e, must.Value(e.pd.CreateSRQ(uverbs.SRQConfig{Depth: 15}))}
}

func (s server) accept() (client, accepted *end) {
	own := *s.end
	own.qp = must.Value(s.pd.CreateQP(uverbs.QPConfig{SendCQ: s.cq, SRQ: s.srq}))
	return s.connect(s.newEnd(uverbs.QPConfig{}), &own)
}

func (s server) offer(slots ...int) {
	for _, slot := range slots {
		s.ok(errorOf(s.srq.PostRecv([]uverbs.RecvWR{{ID: uint64(slot), SGEs: s.span(100*slot, 100)}})))
	}
}

func sharedByTwo(r *rig) {
	s := r.newServer()
	var clients, accepted [2]*end
	for i := range clients {
		clients[i], accepted[i] = s.accept()
	}
	s.offer(0, 1, 2)
	for i := range 50 {
		client, slot := clients[i%2], i%3
		client.run(uverbs.SendWR{SGEs: client.span(i, 100)}, uverbs.OpSend)
		accepted[i%2].succeeds(uint64(slot), uverbs.OpRecv)
		r.same(s.memory[100*slot:][:100], client.memory[i:][:100])
		s.offer(slot)
	}
	r.refused(errorOf(accepted[0].qp.PostRecv([]uverbs.RecvWR{{}})), uverbs.ErrInvalidRequest, "shared receive queue")
	r.refused(s.srq.Close(), uverbs.ErrBusy, "queue pairs")
}

func sharedLimit(r *rig) {
	s := r.newServer()
	client, _ := s.accept()
	s.offer(0, 1, 2, 3)
	r.refused(s.srq.SetLimit(1000), uverbs.ErrInvalidArgument, "1000")
	r.ok(s.srq.SetLimit(3))
	client.run(uverbs.SendWR{}, uverbs.OpSend)
	r.equal("limit with three receives left", must.Value(s.srq.Limit()), 3)
	client.run(uverbs.SendWR{}, uverbs.OpSend)
	r.equal("subject", r.event(uverbs.EventSRQLimit).SRQ, s.srq)
	r.equal("limit after its event", must.Value(s.srq.Limit()), 0)
}

// A failed queue pair leaves the shared receives to the others.
func lastReceive(r *rig) {
	s := r.newServer()
	_, failing := s.accept()
	client, living := s.accept()
	s.offer(4)
	r.ok(failing.qp.Fail())
	// rxe in Linux 6.1 has no such event.
	if r.device.Driver() != "rxe" || !stage.OldKernel() {
		r.equal("subject", r.event(uverbs.EventLastReceive).QP, failing.qp)
	}
	client.run(uverbs.SendWR{}, uverbs.OpSend)
	living.succeeds(4, uverbs.OpRecv)
}

func sharedFull(r *rig) {
	srq := r.newServer().srq
	depth := srq.Config().Depth
	n, err := srq.PostRecv(make([]uverbs.RecvWR, depth+1))
	r.refused(err, uverbs.ErrQueueFull)
	r.equal("posted", n, depth)
	r.equal("holds what was asked", depth >= 15, true)
}
