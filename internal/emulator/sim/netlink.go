package sim

import (
	"encoding/binary"
	"errors"
	"iter"
	"syscall"
	"time"

	"github.com/mdlayher/netlink"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/lists"
)

// socket is a socket of the RDMA netlink family.
type socket struct {
	file
	datagrams  [][]netlink.Message
	subscribed bool
}

// Netlink implements [sys.Kernel].
func (k *Kernel) Netlink() (*netlink.Conn, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := k.syscalls.Decide(NetlinkDial); err != nil {
		return nil, err
	}
	if k.config.NoRDMA {
		return nil, syscall.EPROTONOSUPPORT
	}
	s := new(socket)
	k.install(s, &s.file, func() { k.sockets = lists.Without(k.sockets, s) })
	k.sockets = append(k.sockets, s)
	return netlink.NewConn(s, uint32(s.fd)), nil
}

func (s *socket) SendMessages(requests []netlink.Message) error {
	for _, request := range requests {
		if err := s.Send(request); err != nil {
			return err
		}
	}
	return nil
}

func (s *socket) Send(request netlink.Message) error {
	return s.do(func() error {
		if err := s.kernel.syscalls.Decide(NetlinkRequest); err != nil {
			return err
		}
		parts, err := s.kernel.answer(request)
		header := netlink.Header{Type: request.Header.Type, Sequence: request.Header.Sequence, PID: request.Header.PID}
		if err == nil && isDump(request) {
			header.Flags = netlink.Multi
		}
		// One part to a datagram, so that a reader must go on until the end.
		for _, part := range parts {
			s.push(header, part)
		}
		errno, _ := errors.AsType[syscall.Errno](err)
		status := binary.NativeEndian.AppendUint32(nil, -uint32(errno))
		switch {
		case header.Flags == netlink.Multi:
			header.Type = netlink.Done
			s.push(header, status)
		case err != nil || request.Header.Flags&netlink.Acknowledge != 0:
			header.Type = netlink.Error
			s.push(header, append(status, abi.Bytes(&request.Header)...))
		}
		return nil
	})
}

func isDump(request netlink.Message) bool { return request.Header.Flags&netlink.Dump == netlink.Dump }

func (s *socket) push(header netlink.Header, data []byte) {
	header.Length = uint32(len(abi.Bytes(&header)) + len(data))
	s.datagrams = append(s.datagrams, []netlink.Message{{Header: header, Data: data}})
	s.ready.Broadcast()
}

func (s *socket) Receive() (messages []netlink.Message, err error) {
	err = s.await(func() error {
		if len(s.datagrams) == 0 {
			return errAgain
		}
		messages, s.datagrams = s.datagrams[0], s.datagrams[1:]
		return nil
	})
	return messages, err
}

func (s *socket) ReceiveIter() iter.Seq2[netlink.Message, error] {
	return func(yield func(netlink.Message, error) bool) {
		if messages, err := s.Receive(); err != nil {
			yield(netlink.Message{}, err)
		} else {
			yield(messages[0], nil)
		}
	}
}

func (s *socket) SetDeadline(t time.Time) error  { return s.SetReadDeadline(t) }
func (*socket) SetWriteDeadline(time.Time) error { return nil }
func (s *socket) JoinGroup(group uint32) error   { return s.subscribe(group, true) }
func (s *socket) LeaveGroup(group uint32) error  { return s.subscribe(group, false) }

func (s *socket) subscribe(group uint32, on bool) error {
	return s.do(func() error {
		if group == abi.RDMA_NL_GROUP_NOTIFY {
			s.subscribed = on
		}
		return nil
	})
}

// announce tells subscribers that a device came or went.
func (k *Kernel) announce(d *device, event uint8) {
	data := d.describe(func(e *netlink.AttributeEncoder) { e.Uint8(abi.RDMA_NLDEV_ATTR_EVENT_TYPE, event) })
	for _, s := range k.sockets {
		if s.subscribed {
			s.push(netlink.Header{Type: nldev | abi.RDMA_NLDEV_CMD_MONITOR}, data)
		}
	}
}
