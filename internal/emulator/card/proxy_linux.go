package card

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// Serve answers QEMU on a blocking socket until QEMU closes it. The card then
// lets go of the guest's memory, and keeps only its counts and violations.
func (c *Card) Serve(socket *os.File) error {
	p := &proxy{card: c, socket: socket, files: map[uint64][]byte{}}
	defer p.close()
	for {
		switch err := p.serveOne(); {
		case errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE):
			return nil
		case err != nil:
			return fmt.Errorf("software card: %w", err)
		}
	}
}

// proxy is the card's end of the socket.
type proxy struct {
	card   *Card
	socket *os.File
	// files holds QEMU's memory, by inode. Rings point into it, so it stays mapped.
	files   map[uint64][]byte
	control [256]byte
}

func (p *proxy) serveOne() error {
	var header [proxyHeader]byte
	fds, err := p.readHeader(&header)
	defer func() {
		for _, fd := range fds {
			_ = unix.Close(fd)
		}
	}()
	if err != nil {
		return err
	}
	var body [proxyMaxBody]byte
	kind, length := proxyKind(le.Uint32(header[:])), le.Uint64(header[proxyLength:])
	if length > proxyMaxBody {
		return fmt.Errorf("QEMU sent a message of %d bytes", length)
	}
	if _, err := io.ReadFull(p.socket, body[:length]); err != nil {
		return err
	}
	switch kind {
	case proxyMemoryMap:
		return p.mapMemory(&body, fds)
	case proxyPinInterrupt: // works only with KVM, and the card has no pin
		return nil
	}
	value, err := p.card.access(kind, &body)
	if err == nil {
		_, err = p.socket.Write(append(le.AppendUint64(le.AppendUint64(body[:0], uint64(proxyAnswer)), uint64(len(value))), value[:]...))
	}
	return err
}

// readHeader also returns the descriptors that come with a message.
func (p *proxy) readHeader(header *[proxyHeader]byte) (fds []int, err error) {
	n, controlSize, err := 0, 0, error(unix.EINTR)
	for err == unix.EINTR {
		n, controlSize, _, _, err = unix.Recvmsg(int(p.socket.Fd()), header[:], p.control[:], unix.MSG_CMSG_CLOEXEC)
	}
	if err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(p.control[:controlSize])
	if err == nil && len(messages) > 0 {
		fds, err = unix.ParseUnixRights(&messages[0])
	}
	if err == nil {
		_, err = io.ReadFull(p.socket, header[n:])
	}
	return fds, err
}

// mapMemory takes a map of the guest's memory, with a descriptor for each region.
func (p *proxy) mapMemory(body *[proxyMaxBody]byte, fds []int) error {
	var segments []segment
	for i, fd := range fds[:min(len(fds), memoryRegions)] {
		file, err := p.mapFile(fd)
		if err != nil {
			return err
		}
		start, size, offset := le.Uint64(body[8*i:]), le.Uint64(body[8*(memoryRegions+i):]), le.Uint64(body[8*(2*memoryRegions+i):])
		if offset > uint64(len(file)) || size > uint64(len(file))-offset {
			return errors.New("QEMU named memory beyond its file")
		}
		segments = append(segments, segment{start, file[offset:][:size]})
	}
	p.card.mu.Lock()
	defer p.card.mu.Unlock()
	p.card.memory.segments = segments
	return nil
}

func (p *proxy) mapFile(fd int) (file []byte, err error) {
	var info unix.Stat_t
	if err := unix.Fstat(fd, &info); err != nil {
		return nil, os.NewSyscallError("fstat", err)
	}
	if p.files[info.Ino] == nil {
		p.files[info.Ino], err = unix.Mmap(fd, 0, int(info.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	return p.files[info.Ino], os.NewSyscallError("mmap", err)
}

func (p *proxy) close() {
	c := p.card
	c.mu.Lock()
	defer c.mu.Unlock()
	c.firmware.reset()
	c.fabric.Close()
	c.memory.segments = nil
	for _, file := range p.files {
		_ = unix.Munmap(file)
	}
}
