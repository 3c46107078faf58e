package uverbs

import (
	"errors"
	"fmt"
	"math"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/ioctl"
)

// DMABuf is a part of the memory that a driver shares by a file descriptor, as the
// drivers of GPUs do.
type DMABuf struct {
	FD          int
	Offset, Len uint64
	// Addr is how requests name the first byte, such as by its address on the GPU. It
	// must lie as far into a page as Offset does.
	Addr uint64
}

// RegisterDMABuf is [PD.Register] for a dma-buf. Name its parts with [MR.SGEAt]. The
// region keeps the memory alive, so the descriptor may be closed, and it does not count
// as locked memory. mlx5 can do this, and rxe cannot.
func (pd *PD) RegisterDMABuf(buf DMABuf, access Access) (*MR, error) {
	mr := &MR{addr: buf.Addr, length: buf.Len}
	mr.object = pd.child(kindMR, mr)
	if err := mr.create("register dma-buf", func() error { return mr.registerDMABuf(pd, &buf, access) }); err != nil {
		return nil, err
	}
	return mr, nil
}

func (mr *MR) registerDMABuf(pd *PD, buf *DMABuf, access Access) error {
	access, err := mr.check(buf.Offset, access)
	if err := errors.Join(err, checkRanges(limit{"FD", buf.FD, 0, math.MaxInt32})); err != nil {
		return err
	}
	err = mr.created(mr.device.channel.Call(abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_REG_DMABUF_MR,
		ioctl.NewHandle(abi.UVERBS_ATTR_REG_DMABUF_MR_HANDLE, &mr.handle),
		ioctl.Handle(abi.UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE, pd.handle),
		ioctl.Const(abi.UVERBS_ATTR_REG_DMABUF_MR_OFFSET, buf.Offset),
		ioctl.Const(abi.UVERBS_ATTR_REG_DMABUF_MR_LENGTH, buf.Len),
		ioctl.Const(abi.UVERBS_ATTR_REG_DMABUF_MR_IOVA, buf.Addr),
		ioctl.Uint32(abi.UVERBS_ATTR_REG_DMABUF_MR_FD, uint32(buf.FD)),
		// The kernel refuses WindowBind here, and mlx5 binds without it.
		ioctl.Uint32(abi.UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS, uint32(access&^WindowBind)),
		ioctl.Out(abi.UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, abi.Bytes(&mr.lkey)),
		ioctl.Out(abi.UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, abi.Bytes(&mr.rkey))))
	switch {
	case errors.Is(err, syscall.EOPNOTSUPP), errors.Is(err, syscall.EPROTONOSUPPORT):
		return fmt.Errorf("%w: the device cannot reach this memory; that takes mlx5, a kernel with on-demand paging, "+
			"and an owner that allows peer-to-peer DMA (%w)", ErrUnsupported, err)
	case errors.Is(err, syscall.EBADF), errors.Is(err, syscall.EINVAL):
		return fmt.Errorf("%w: descriptor %d must be an open dma-buf of at least %d bytes (%w)", ErrInvalidArgument, buf.FD, buf.Offset+buf.Len, err)
	}
	return err
}
