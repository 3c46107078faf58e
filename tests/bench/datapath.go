package main

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/uverbs"
)

func init() {
	register(suite{
		name:         "datapath",
		about:        "software cost of one request through uverbs and through libmlx5, on an adapter that does nothing.\nA card adds its write-combining flush and cache misses to every figure.",
		rounds:       21,
		instructions: true,
		run:          runDatapath,
	})
}

// operation is what one turn of a timed loop does: the posts that it has, then
// its polls.
type operation struct {
	name string
	// batch is the length of each post and poll.
	batch int
	send  *uverbs.SendWR
	recv  bool
	// polls are of completions that are ready, unless the loop leaves none.
	polls int
	// backlog is posted and completed before the loop, for its polls.
	backlog *operation
}

func operations() []operation {
	buffer := []uverbs.SGE{{Addr: 0x10000, Len: 64, LKey: 0x1234}}
	word := []uverbs.SGE{{Addr: 0x10000, Len: 8, LKey: 0x1234}}
	send := &uverbs.SendWR{Op: uverbs.OpSend, Flags: uverbs.Signaled, SGEs: buffer}
	all := []operation{
		{name: "round", batch: 1, send: send, recv: true, polls: 2},
		{name: "poll, empty", batch: 1, polls: 1},
	}
	for _, op := range []operation{
		{name: "send", send: send},
		{name: "send, 64 B inline", send: &uverbs.SendWR{Op: uverbs.OpSend, Inline: make([]byte, 64)}},
		{name: "send, two SGEs", send: &uverbs.SendWR{Op: uverbs.OpSend, SGEs: []uverbs.SGE{buffer[0], buffer[0]}}},
		{name: "datagram", send: &uverbs.SendWR{Op: uverbs.OpSend, SGEs: buffer, To: &uverbs.Destination{Path: 0}}},
		{name: "write", send: &uverbs.SendWR{Op: uverbs.OpWrite, SGEs: buffer}},
		{name: "read", send: &uverbs.SendWR{Op: uverbs.OpRead, SGEs: buffer}},
		{name: "fetch and add", send: &uverbs.SendWR{Op: uverbs.OpFetchAdd, SGEs: word}},
		{name: "bind", send: &uverbs.SendWR{Op: uverbs.OpBind, Bind: &uverbs.Bind{Range: buffer[0], NewKey: 1, Access: uverbs.RemoteWrite}}},
		{name: "invalidate", send: &uverbs.SendWR{Op: uverbs.OpLocalInvalidate}},
		{name: "receive", recv: true},
		{name: "poll, a send", polls: 1, backlog: &operation{send: send}},
		{name: "poll, a receive", polls: 1, backlog: &operation{recv: true}},
	} {
		single, batched := op, op
		single.batch, batched.batch, batched.name = 1, 16, op.name+" x16"
		all = append(all, single, batched)
	}
	return all
}

// afresh measures on a new device each time. Where a library's memory happens
// to lie can move a figure by a third, through aliasing in the processor.
func afresh(open func() (*rig, error), op operation) measurement {
	return func() (float64, error) {
		r, err := open()
		if err != nil {
			return 0, fmt.Errorf("open the fake device: %w", err)
		}
		figure, err := r.measurement(op)()
		return figure, errors.Join(err, r.close())
	}
}

func runDatapath(compare func(comparison) error) error {
	for _, op := range operations() {
		goals := [3]float64{0, 1, 0}
		if op.send != nil && op.recv {
			goals = [3]float64{2, 1.5, 5}
		}
		if err := compare(comparison{name: op.name, unit: "ns", ours: afresh(verbenaRig, op), peers: []peer{
			{"libmlx5", afresh(lockedRig, op), goals[0]},
			{"libmlx5, locks off", afresh(unlockedRig, op), goals[1]},
			{"libmlx5 through cgo", afresh(cgoRig, op), goals[2]},
		}}); err != nil {
			return err
		}
	}
	return nil
}
