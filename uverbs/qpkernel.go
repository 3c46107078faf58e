package uverbs

import (
	"errors"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// qpKernel is a QP's commands for a provider whose device is the kernel.
type qpKernel QP

// doorbell is a POST_SEND with no requests. It holds its own response, so the
// system call's hold on the command covers the address inside it.
type doorbell struct {
	command struct {
		header  abi.IbUverbsCmdHdr
		request abi.IbUverbsPostSend
	}
	response abi.IbUverbsPostSendResp
	// A write costs half as much as an ioctl, but the kernel refuses it once
	// the process has changed its credentials.
	writeRefused bool
}

const commandWord = 4

func (k *qpKernel) Doorbell() error { return k.do("post send", k.ring) }

func (k *qpKernel) ring() error {
	b := &k.bell
	b.command.header = abi.IbUverbsCmdHdr{
		Command: abi.IB_USER_VERBS_CMD_POST_SEND,
		InWords: uint16(unsafe.Sizeof(b.command) / commandWord), OutWords: uint16(unsafe.Sizeof(b.response) / commandWord),
	}
	b.command.request = abi.IbUverbsPostSend{
		Response: address(abi.Bytes(&b.response)), QpHandle: k.handle, WqeSize: uint32(unsafe.Sizeof(abi.IbUverbsSendWr{})),
	}
	if !b.writeRefused {
		if err := k.device.file.WriteBrief(abi.Bytes(&b.command)); err == nil || !errors.Is(err, syscall.EACCES) {
			return err
		}
		b.writeRefused = true
	}
	return k.device.invoke(abi.IB_USER_VERBS_CMD_POST_SEND, abi.Bytes(&b.command.request), abi.Bytes(&b.response))
}

func (k *qpKernel) Flush() {
	qp := (*QP)(k)
	// A queue pair that takes no commands has nothing left to flush.
	_ = qp.do("flush", func() error {
		attr, err := qp.query()
		if err != nil || attr.State != StateError {
			return err
		}
		return qp.modify(QPAttr{State: StateError}, AttrState)
	})
}
