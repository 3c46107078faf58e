package uverbs

import (
	"cmp"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/ioctl"
)

// srqLimitMask is the kernel's IB_SRQ_LIMIT.
const srqLimitMask = 1 << 1

// SRQConfig sizes a shared receive queue. Zero fields take their defaults.
type SRQConfig struct {
	// Depth is the number of receives that fit; the default is 64.
	Depth int
	// SGEs is the longest list of one receive; the default is 1.
	SGEs int
}

// SRQ is a receive queue that many queue pairs draw on. It is safe for
// concurrent use.
type SRQ struct {
	ring provider.SRQ
	object
}

// CreateSRQ makes a shared receive queue.
func (pd *PD) CreateSRQ(config SRQConfig) (*SRQ, error) {
	srq := new(SRQ)
	srq.object = pd.child(kindSRQ, srq)
	if err := srq.create("create shared receive queue", func() error { return srq.build(pd, config) }); err != nil {
		return nil, err
	}
	return srq, nil
}

func (srq *SRQ) build(pd *PD, config SRQConfig) (err error) {
	d := srq.device
	depth, sges := cmp.Or(config.Depth, defaultWorkDepth), cmp.Or(config.SGEs, 1)
	if err := checkSizes(limit{"Depth", depth, 1, d.attr.MaxSRQWR}, limit{"SGEs", sges, 1, d.attr.MaxSRQSGE}); err != nil {
		return err
	}
	srq.ring, err = d.provider.CreateSRQ(depth, sges, func(depth, sges int, in, out []byte) (int, int, error) {
		var grantedDepth, grantedSGEs uint32
		err := d.channel.Call(abi.UVERBS_OBJECT_SRQ, abi.UVERBS_METHOD_SRQ_CREATE,
			ioctl.NewHandle(abi.UVERBS_ATTR_CREATE_SRQ_HANDLE, &srq.handle),
			ioctl.Handle(abi.UVERBS_ATTR_CREATE_SRQ_PD_HANDLE, pd.handle),
			ioctl.Const(abi.UVERBS_ATTR_CREATE_SRQ_TYPE, abi.IB_UVERBS_SRQT_BASIC),
			ioctl.Const(abi.UVERBS_ATTR_CREATE_SRQ_USER_HANDLE, srq.id),
			ioctl.Uint32(abi.UVERBS_ATTR_CREATE_SRQ_MAX_WR, uint32(depth)),
			ioctl.Uint32(abi.UVERBS_ATTR_CREATE_SRQ_MAX_SGE, uint32(sges)),
			ioctl.Uint32(abi.UVERBS_ATTR_CREATE_SRQ_LIMIT, 0),
			ioctl.FD(abi.UVERBS_ATTR_CREATE_SRQ_EVENT_FD, d.eventFile.Fd()),
			ioctl.Out(abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, abi.Bytes(&grantedDepth)),
			ioctl.Out(abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, abi.Bytes(&grantedSGEs)),
			ioctl.DriverIn(in), ioctl.DriverOut(out))
		return int(grantedDepth), int(grantedSGEs), srq.created(err)
	})
	return err
}

func (srq *SRQ) setGates(reason error) { setGate(srq.ring.Gate(), reason) }
func (srq *SRQ) release() error        { return srq.ring.Release() }

// Config returns the sizes that were granted, which may exceed those asked for.
func (srq *SRQ) Config() SRQConfig {
	caps := srq.ring.Caps()
	return SRQConfig{Depth: caps.RecvDepth, SGEs: caps.RecvSGEs}
}

// SetLimit asks for one EventSRQLimit, when a message leaves fewer than n
// receives posted. The limit is then zero again, which asks for none.
func (srq *SRQ) SetLimit(n int) error {
	return srq.do("set the limit of a shared receive queue", func() error {
		if err := checkRanges(limit{"the limit", n, 0, srq.Config().Depth}); err != nil {
			return err
		}
		request := abi.IbUverbsModifySrq{SrqHandle: srq.handle, AttrMask: srqLimitMask, SrqLimit: uint32(n)}
		// rxe insists on its payload, though only a resize reads it.
		var driver ioctl.Payload
		if srq.device.isSoftware() {
			driver.In = abi.Bytes(&abi.RxeModifySrqCmd{})
		}
		return srq.device.channel.Invoke(abi.IB_USER_VERBS_CMD_MODIFY_SRQ, ioctl.Payload{In: abi.Bytes(&request)}, driver)
	})
}

// Limit returns the limit that is armed now, or zero.
func (srq *SRQ) Limit() (int, error) {
	var response abi.IbUverbsQuerySrqResp
	err := srq.do("query shared receive queue", func() error {
		return srq.device.invoke(abi.IB_USER_VERBS_CMD_QUERY_SRQ, abi.Bytes(&abi.IbUverbsQuerySrq{SrqHandle: srq.handle}), abi.Bytes(&response))
	})
	return int(response.SrqLimit), err
}

// Close destroys the queue, once its queue pairs are closed. Receives that are
// still posted never complete.
func (srq *SRQ) Close() error { return srq.close() }
