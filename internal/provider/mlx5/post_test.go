package mlx5_test

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"testing"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/fakemlx5"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/internal/testing/oracle"
	"github.com/verbena-rdma/verbena/uverbs"
)

// anySend is as often just outside a rule as just inside it.
func anySend(t *rapid.T) uverbs.SendWR {
	sge := rapid.Custom(func(t *rapid.T) uverbs.SGE {
		return uverbs.SGE{Len: rapid.SampledFrom([]uint32{8, 8, 0, 1, 4096, 1 << 30, 1<<30 + 1, uverbs.MaxSGELen, uverbs.MaxSGELen + 1, math.MaxUint32}).Draw(t, "Len")}
	})
	return uverbs.SendWR{
		Op:         uverbs.Opcode(rapid.OneOf(rapid.Uint8Max(11), rapid.Uint8Max(9), rapid.Just[uint8](0x20), rapid.Uint8()).Draw(t, "Op")),
		Flags:      rapid.SampledFrom([]uverbs.SendFlags{0, 1, 2, 7, 7, 7, 8, 0x80}).Draw(t, "Flags"),
		SGEs:       rapid.SliceOfN(sge, 0, 3).Draw(t, "SGEs"),
		Inline:     make([]byte, rapid.SampledFrom([]int{0, 0, 0, 0, 1, 60, 61}).Draw(t, "Inline")),
		RemoteAddr: rapid.SampledFrom([]uint64{0, 8, 4}).Draw(t, "RemoteAddr"),
		Bind: rapid.Ptr(rapid.Custom(func(t *rapid.T) uverbs.Bind {
			return uverbs.Bind{
				Range: sge.Draw(t, "Range"), NewKey: rapid.SampledFrom([]uint32{0, 0xff, 0x100}).Draw(t, "NewKey"),
				Access: rapid.SampledFrom([]uverbs.Access{0, everyRight, uverbs.LocalWrite, 1 << 20}).Draw(t, "Access"),
			}
		}), true).Draw(t, "Bind"),
		To: rapid.Ptr(rapid.Custom(func(t *rapid.T) uverbs.Destination {
			return uverbs.Destination{Path: 0, QPNum: rapid.SampledFrom([]uint32{1, 1<<24 - 1, 1 << 24}).Draw(t, "QPNum")}
		}), true).Draw(t, "To"),
	}
}

func TestPostSendRefusesExactlyWhatEveryProviderMust(t *testing.T) {
	kernel := fakemlx5.New(fakemlx5.Shape{})
	library, err := oracle.OpenVerbena(kernel)
	must.OK(t, err)
	defer func() { must.OK(t, errors.Join(library.Close(), kernel.Close())) }()
	path := uverbs.AHAttr{Port: 1, GID: netip.MustParseAddr("2001:db8::2"), GIDIndex: fakemlx5.GIDIndex}
	_, err = library.CreateCQ(1)
	must.OK(t, errors.Join(err, library.CreateAH(path)))
	caps := provider.Caps{SendSGEs: 2, MaxInline: 60, MaxMessage: 1 << 30}
	for slot, transport := range []uverbs.QPType{uverbs.RC, uverbs.UC, uverbs.UD} {
		_, _, err := library.CreateQP(slot, oracle.QPSpec{Type: transport, Sizes: oracle.Sizes{SendSGEs: caps.SendSGEs, MaxInline: caps.MaxInline}})
		must.OK(t, errors.Join(err, oracle.Connect(library, slot, transport, oracle.Peer{Path: path})))
		qp := kernel.QPs[slot]
		rapid.Check(t, func(t *rapid.T) {
			for _, wr := range rapid.SliceOfN(rapid.Custom(anySend), 20, 20).Draw(t, "requests") {
				want := provider.CheckSend(&wr, provider.Transport(transport), &caps)
				if want == nil && transport == uverbs.UD {
					want = provider.CheckDatagram(provider.LengthOf(&wr), 4096)
				}
				// The good request before it must go out either way.
				first := qp.Record.Word(1)
				posted, err := library.PostSend(slot, []uverbs.SendWR{{To: &uverbs.Destination{Path: 0}}, wr})
				if fmt.Sprint(err) != fmt.Sprint(want) || (posted == 1) != (want != nil) || (qp.Record.Word(1) == first+1) != (want != nil) {
					t.Fatalf("posted %d, %v; want %v", posted, err, want)
				}
				for counter := range uint32(posted) {
					kernel.CQs[0].Produce(qp, fakemlx5.Sent, uint16(first+counter), new(fakemlx5.Entry))
					if n, err := library.Poll(0, make([]uverbs.Completion, 1)); n != 1 {
						t.Fatal(n, err)
					}
				}
			}
		})
	}
}

func TestSendsAreRefusedBeforeRTS(t *testing.T) {
	r := newRig(t, nil)
	qp := r.createQP(uverbs.QPConfig{})
	_, err := qp.Init(&uverbs.InitConfig{Peer: r.addr})
	must.OK(t, err)
	if posted, err := qp.PostSend([]uverbs.SendWR{{}}); posted != 0 || !errors.Is(err, uverbs.ErrWrongState) {
		t.Errorf("posted %d, %v", posted, err)
	}
}

func TestEmptySGEsNeverReachASharedQueue(t *testing.T) {
	r := newRig(t, nil)
	srq, err := r.pd.CreateSRQ(uverbs.SRQConfig{SGEs: 3})
	must.OK(t, err)
	qp := r.looped(uverbs.QPConfig{SRQ: srq, MaxInline: 8})
	_, err = srq.PostRecv([]uverbs.RecvWR{{ID: 1, SGEs: append(r.sges(100, 0), r.sges(0, 5)...)}})
	must.OK(t, err)
	r.post(qp, uverbs.SendWR{Inline: []byte("hello")})
	if r.expect(1); string(r.mr.Bytes()[:5]) != "hello" {
		t.Error("the message went to the empty SGE, which the adapter takes for 2 GiB")
	}
}

func TestReadsNeedResponderResources(t *testing.T) {
	r := newRig(t, nil)
	qp := r.createQP(uverbs.QPConfig{})
	self, err := qp.Init(&uverbs.InitConfig{Peer: r.addr, Access: everyRight})
	must.OK(t, err)
	must.OK(t, qp.Connect(self))
	// With none, mlx5 drops the rights to read and to run atomics in silence.
	attr, err := qp.Query()
	if must.OK(t, err); attr.ResponderResources == 0 {
		t.Error("Connect left no responder resources")
	}
	r.post(qp, uverbs.SendWR{ID: 1, Op: uverbs.OpRead, SGEs: r.sges(0, 8), RemoteAddr: r.mr.Addr() + 8, RKey: r.mr.RKey(), Flags: uverbs.Signaled})
	r.expect(1)
}

func TestLiteralRequestsAllocateNothing(t *testing.T) {
	if sys.RaceEnabled {
		t.Skip("the race detector allocates")
	}
	r := newRig(t, nil)
	qp, buffer := r.looped(uverbs.QPConfig{MaxInline: 8}), r.sges(0, 8)[0]
	if allocations := testing.AllocsPerRun(100, func() {
		var done [2]uverbs.Completion
		received, _ := qp.PostRecv([]uverbs.RecvWR{{SGEs: []uverbs.SGE{buffer}}})
		sent, _ := qp.PostSend([]uverbs.SendWR{{Inline: []byte{1, 2, 3}, Flags: uverbs.Signaled}})
		if polled, _ := r.cq.Poll(done[:]); received+sent+polled != 4 {
			t.Fatal(received, sent, polled)
		}
	}); allocations != 0 {
		t.Errorf("a round made %v allocations", allocations)
	}
}
