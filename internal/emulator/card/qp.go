package card

import (
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/emulator/ifc"
)

// transports are numbered as the driver's MLX5_QP_ST_*.
var transports = map[uint8]connectx.Transport{
	0x0: connectx.Reliable, 0x1: connectx.Unreliable, 0x2: connectx.Datagram, 0x8: connectx.Management, 0xc: connectx.Registration,
}

// Where a queue pair's receives come from.
const (
	ownReceives    = 0
	sharedReceives = 1
	noReceives     = 3
)

// madeByVerbena tells our provider's queue pairs, which alone are held to the
// strict rules. It takes its user indexes from the upper half of their range.
// libmlx5 counts from zero, and the kernel leaves all ones.
func madeByVerbena(userIndex uint32) bool { return userIndex >= 1<<23 && userIndex != mask24 }

func (f *firmware) createQP(in ifc.CreateQpIn, out answer) error {
	context := in.Qpc()
	spec, err := f.qpSpec(context)
	if err != nil {
		return err
	}
	size, err := spec.RingSize()
	if err != nil {
		return err
	}
	pages := connectx.PageList{Addresses: in.Pas(), LogSize: context.LogPageSize(), Offset: context.PageOffset()}
	if spec.Ring, err = pages.Ring(f.memory, size); err != nil {
		return err
	}
	var qp *connectx.QP
	spec.Notify = func(event connectx.Event) { f.events.ofQueue(event, qp.Number()) }
	if qp, err = f.adapter.CreateQP(spec); err != nil {
		return err
	}
	out.setNumber(qp.Number())
	ifc.CreateQpOut(out).SetEce(f.adapter.OfferECE(in.Ece()))
	return nil
}

func (f *firmware) qpSpec(c ifc.Qpc) (connectx.QPSpec, error) {
	transport, known := transports[c.St()]
	spec := connectx.QPSpec{
		Transport: transport, SendCQ: f.adapter.CQ(c.CqnSnd()), ReceiveCQ: f.adapter.CQ(c.CqnRcv()), UAR: f.uars[c.UarPage()],
		UserIndex: c.UserIndex(), Strict: madeByVerbena(c.UserIndex()), ScatterReceives: c.CsRes() != 0, ScatterSends: c.CsReq() != 0,
	}
	if spec.Record = f.record(c.DbrAddr()); !c.NoSq() {
		spec.SendBlocks = 1 << c.LogSqSize()
	}
	switch kind := c.RqType(); {
	case !known || c.WqSignature():
		return spec, connectx.BadParameter
	case kind == ownReceives:
		spec.Receives, spec.ReceiveStride = 1<<c.LogRqSize(), 16<<c.LogRqStride()
	case kind == sharedReceives:
		if spec.SRQ = f.adapter.SRQ(c.SrqnRmpnXrqn()); spec.SRQ == nil {
			return spec, connectx.BadResource
		}
	case kind != noReceives:
		return spec, connectx.BadParameter
	}
	return spec, nil
}

// withQP acts on the queue pair of a number.
func (f *firmware) withQP(number uint32, act func(*connectx.QP) error) error {
	qp := f.adapter.QP(number)
	if qp == nil || f.sendQueues[number] {
		return connectx.BadResource
	}
	return act(qp)
}

func (f *firmware) destroyQP(in header, _ answer) error {
	return f.withQP(in.number(), func(qp *connectx.QP) error {
		qp.Destroy()
		return nil
	})
}

// queryQP gives as much as there is room for, since Linux 6.1 knows a shorter answer.
func (f *firmware) queryQP(in header, out answer) error {
	return f.withQP(in.number(), func(qp *connectx.QP) error {
		context, whole := qp.Context(), ifc.New[ifc.QueryQpOut]()
		formatQPContext(whole.Qpc(), &context)
		copy(out, whole)
		return nil
	})
}

// moveQP is for the commands that bring a context, all in the same form.
func moveQP(move connectx.Move) command {
	return sized(func(f *firmware, in ifc.Rst2initQpIn, out ifc.Rst2initQpOut) error {
		context := parseQPContext(in.Qpc())
		if err := f.checkNumber(kindDomain, context.Domain); err != nil && move == connectx.ResetToInit {
			return err
		}
		return f.withQP(in.Qpn(), func(qp *connectx.QP) error {
			err := qp.Modify(move, connectx.Options(in.OptParamMask()), &context)
			if err == nil {
				out.SetEce(qp.AgreeECE(in.Ece()))
			}
			return err
		})
	})
}

// stopQP is for the two that bring none.
func stopQP(move connectx.Move) command {
	return sized(func(f *firmware, in header, _ answer) error {
		return f.withQP(in.number(), func(qp *connectx.QP) error { return qp.Modify(move, 0, nil) })
	})
}

func changeGroup(change func(*connectx.QP, [16]byte) error) command {
	return sized(func(f *firmware, in ifc.AttachToMcgIn, _ answer) error {
		return f.withQP(in.Qpn(), func(qp *connectx.QP) error { return change(qp, [16]byte(in.MulticastGid())) })
	})
}
