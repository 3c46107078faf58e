package control

import (
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/oncrpc"
)

func FuzzReceive(f *testing.F) {
	for procedure := range Grow + 2 {
		call := oncrpc.Call{Program: Program, Version: version, Procedure: uint32(procedure)}
		for _, word := range []uint32{2, 9, 7} {
			call.Args.Uint32(word)
		}
		message := call.Args.AppendTo(call.AppendHeader(nil, 1))
		f.Add(message)
		f.Add(message[:len(message)-5])
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		if !IsCall(message) {
			return
		}
		var c Channel
		m := c.Receive(message)
		if m.Procedure > Grow || len(m.XIDs) > len(message)/4 || !slices.IsSorted(m.XIDs) || m.Procedure != Cancel && m.XIDs != nil {
			t.Errorf("got %+v", m)
		}
		if answered := c.Due(); answered == (m.Procedure == GoingAway) {
			t.Errorf("procedure %d is answered: %v", m.Procedure, answered)
		}
	})
}
