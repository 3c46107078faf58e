package oracle

import (
	"context"
	"errors"
	"time"

	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/uverbs"
)

// Verbena is package uverbs as a Library.
type Verbena struct {
	Device *uverbs.Device
	CQs    []*uverbs.CQ
	QPs    map[int]*uverbs.QP

	pd  *uverbs.PD
	srq *uverbs.SRQ
	ahs []*uverbs.AH
}

// OpenVerbena opens the first device of a kernel.
func OpenVerbena(kernel sys.Kernel) (*Verbena, error) {
	defer sys.Use(kernel)()
	device, err := uverbs.Open("")
	if err != nil {
		return nil, err
	}
	pd, err := device.AllocPD()
	if err != nil {
		return nil, errors.Join(err, device.Close())
	}
	return &Verbena{Device: device, pd: pd, QPs: map[int]*uverbs.QP{}}, nil
}

// Register implements Library.
func (v *Verbena) Register(buf []byte, access uverbs.Access) (uint32, error) {
	mr, err := v.pd.Register(buf, access)
	if err != nil {
		return 0, err
	}
	return mr.LKey(), nil
}

// RegisterDMABuf implements Library.
func (v *Verbena) RegisterDMABuf(buf uverbs.DMABuf, access uverbs.Access) (lkey, rkey uint32, err error) {
	mr, err := v.pd.RegisterDMABuf(buf, access)
	if err != nil {
		return 0, 0, err
	}
	return mr.LKey(), mr.RKey(), nil
}

// AllocMW implements Library.
func (v *Verbena) AllocMW() (uint32, error) {
	mw, err := v.pd.AllocMW()
	if err != nil {
		return 0, err
	}
	return mw.RKey(), nil
}

// CreateCQ implements Library.
func (v *Verbena) CreateCQ(depth int) (int, error) { return v.createCQ(uverbs.CQConfig{Depth: depth}) }

// CreateTimedCQ implements Library.
func (v *Verbena) CreateTimedCQ(depth int) (int, error) {
	return v.createCQ(uverbs.CQConfig{Depth: depth, Timestamps: true})
}

// Moderate implements Library.
func (v *Verbena) Moderate(cq, count int, period time.Duration) error {
	return v.CQs[cq].Moderate(count, period)
}

// Times implements Library.
func (v *Verbena) Times(cq int) []time.Time { return v.CQs[cq].Times() }

func (v *Verbena) createCQ(config uverbs.CQConfig) (int, error) {
	cq, err := v.Device.CreateCQ(config)
	if err != nil {
		return 0, err
	}
	v.CQs = append(v.CQs, cq)
	return cq.Depth(), nil
}

// CreateSRQ implements Library.
func (v *Verbena) CreateSRQ(config uverbs.SRQConfig) (_ uverbs.SRQConfig, err error) {
	if v.srq, err = v.pd.CreateSRQ(config); err != nil {
		return config, err
	}
	return v.srq.Config(), nil
}

// CreateAH implements Library.
func (v *Verbena) CreateAH(path uverbs.AHAttr) error {
	ah, err := v.pd.CreateAH(path)
	v.ahs = append(v.ahs, ah)
	return err
}

// CreateQP implements Library.
func (v *Verbena) CreateQP(slot int, spec QPSpec) (uint32, Sizes, error) {
	c := uverbs.QPConfig{
		Type: spec.Type, SendCQ: v.CQs[spec.SendCQ], RecvCQ: v.CQs[spec.RecvCQ], SignalAll: spec.SignalAll,
		SendDepth: spec.SendDepth, RecvDepth: spec.RecvDepth, SendSGEs: spec.SendSGEs, RecvSGEs: spec.RecvSGEs, MaxInline: spec.MaxInline,
	}
	if spec.Shared {
		c.SRQ = v.srq
	}
	qp, err := v.pd.CreateQP(c)
	if err != nil {
		return 0, Sizes{}, err
	}
	v.QPs[slot], c = qp, qp.Config()
	return qp.Num(), Sizes{c.SendDepth, c.RecvDepth, c.SendSGEs, c.RecvSGEs, c.MaxInline}, nil
}

// ModifyQP implements Library.
func (v *Verbena) ModifyQP(slot int, attr uverbs.QPAttr, mask uverbs.QPAttrMask) error {
	return v.QPs[slot].Modify(attr, mask)
}

// ECE implements Library.
func (v *Verbena) ECE(slot int) uverbs.ECE { return v.QPs[slot].ECE() }

// ProposeECE implements Library.
func (v *Verbena) ProposeECE(slot int, peer uverbs.ECE) error {
	v.QPs[slot].ProposeECE(peer)
	return nil
}

// DestroyQP implements Library.
func (v *Verbena) DestroyQP(slot int) error { return v.QPs[slot].Close() }

// Resolve replaces each request's To with the one that uverbs takes.
func (v *Verbena) Resolve(requests []uverbs.SendWR) []uverbs.SendWR {
	for i := range requests {
		if to := requests[i].To; to != nil {
			ah, _ := to.Path.(int)
			requests[i].To = v.ahs[ah].Destination(to.QPNum, to.QKey)
		}
	}
	return requests
}

// PostSend implements Library.
func (v *Verbena) PostSend(slot int, requests []uverbs.SendWR) (int, error) {
	return v.QPs[slot].PostSend(v.Resolve(requests))
}

// PostRecv implements Library.
func (v *Verbena) PostRecv(slot int, requests []uverbs.RecvWR) (int, error) {
	if slot == SharedQueue {
		return v.srq.PostRecv(requests)
	}
	return v.QPs[slot].PostRecv(requests)
}

// Poll implements Library.
func (v *Verbena) Poll(cq int, into []uverbs.Completion) (int, error) { return v.CQs[cq].Poll(into) }

// Arm implements Library.
func (v *Verbena) Arm(cq int, solicitedOnly bool) error { return v.CQs[cq].Arm(solicitedOnly) }

// TakeEvent implements Library.
func (v *Verbena) TakeEvent(cq int) error { return v.CQs[cq].WaitEvent(context.Background()) }

// Close implements Library.
func (v *Verbena) Close() error { return v.Device.Close() }
