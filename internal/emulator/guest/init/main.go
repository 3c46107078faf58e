//go:build linux

// Init is the guest's first process. It loads the modules and waits, which is
// where the host takes its snapshot. Then it runs one job on the host's files.
// Package guest compiles it from embedded source, so it imports only the
// standard library and the protocol.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/guest/protocol"
)

func main() {
	if os.Getpid() != 1 {
		log.Fatal("this is the first process of the test guest, and runs nowhere else")
	}
	// Leaving panics the kernel, and the host then shows the console.
	log.Fatal(serve())
}

func serve() error {
	if err := mountAll(mount{"devtmpfs", "/dev", "devtmpfs", ""}); err != nil {
		return err
	}
	if err := loadModules(); err != nil {
		return err
	}
	port, err := openPort()
	if err != nil {
		return err
	}
	h := &host{in: json.NewDecoder(port), out: json.NewEncoder(port)}
	h.send(protocol.Message{Kind: protocol.Ready})
	var job protocol.Job
	if err := h.in.Decode(&job); err != nil {
		return err
	}
	if err := enter(job); err != nil {
		return err
	}
	if job.Card {
		if err := prepareForCard(); err != nil {
			return err
		}
	}
	status, err := h.run(job)
	if err != nil {
		return err
	}
	if text := kernelFault(); text != nil {
		h.send(protocol.Message{Kind: protocol.Fault, Data: text})
	}
	h.send(protocol.Message{Kind: protocol.Exit, Status: status})
	time.Sleep(time.Hour)
	return errors.New("the host did not stop the guest")
}

// openPort waits for the virtio port, which appears a little after its driver.
func openPort() (*os.File, error) {
	for range 6000 {
		if ports, _ := filepath.Glob("/dev/vport*p1"); len(ports) > 0 {
			return os.OpenFile(ports[0], os.O_RDWR, 0)
		}
		time.Sleep(10 * time.Millisecond)
	}
	return nil, errors.New("no virtio port: the kernel needs CONFIG_VIRTIO_CONSOLE")
}

type host struct {
	in  *json.Decoder
	mu  sync.Mutex
	out *json.Encoder
	// asking holds the connection of each request that waits for its answer.
	asking sync.Map
}

func (h *host) send(message protocol.Message) {
	h.mu.Lock()
	err := h.out.Encode(message)
	h.mu.Unlock()
	if err != nil {
		log.Fatal(err)
	}
}

// stream sends what is written to it as one kind of message.
type stream struct {
	*host
	kind protocol.Kind
}

func (s stream) Write(data []byte) (int, error) {
	s.send(protocol.Message{Kind: s.kind, Data: data})
	return len(data), nil
}

// relayRequests passes on what processes ask of the host.
func (h *host) relayRequests() error {
	listener, err := net.Listen("unix", protocol.Requests)
	if err != nil {
		return err
	}
	go func() {
		for number := uint64(1); ; number++ {
			conn, err := listener.Accept()
			if err != nil {
				log.Fatal(err)
			}
			go func() {
				// The host answers a request that does not parse with an error.
				var request json.RawMessage
				_ = json.NewDecoder(conn).Decode(&request)
				h.asking.Store(number, conn)
				h.send(protocol.Message{Kind: protocol.Request, Request: number, Data: request})
			}()
		}
	}()
	return os.Chmod(protocol.Requests, 0o666)
}

func (h *host) run(job protocol.Job) (int, error) {
	if err := h.relayRequests(); err != nil {
		return 0, err
	}

	cmd := &exec.Cmd{
		Path: job.Args[0], Args: job.Args, Env: job.Env, Dir: job.Dir,
		Stdout: stream{h, protocol.Stdout}, Stderr: stream{h, protocol.Stderr},
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
		WaitDelay:   5 * time.Second, // for the output of children that outlive it
	}
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	go func() {
		for {
			var notice protocol.Notice
			if h.in.Decode(&notice) != nil {
				return
			}
			if conn, asked := h.asking.LoadAndDelete(notice.Request); asked {
				_, _ = conn.(net.Conn).Write(notice.Answer)
				_ = conn.(net.Conn).Close()
			} else {
				_ = syscall.Kill(-cmd.Process.Pid, syscall.Signal(notice.Signal))
			}
		}
	}()
	_ = cmd.Wait()
	if status, ok := cmd.ProcessState.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return 128 + int(status.Signal()), nil
	}
	return cmd.ProcessState.ExitCode(), nil
}

// kernelFault returns the kernel's log if the kernel has marked itself unsound.
func kernelFault() []byte {
	const badPage, oops, warning = 1 << 5, 1 << 7, 1 << 9
	text, _ := os.ReadFile("/proc/sys/kernel/tainted")
	taint, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err == nil && taint&(badPage|oops|warning) == 0 {
		return nil
	}
	const readAll = 3 // SYSLOG_ACTION_READ_ALL
	buffer := make([]byte, 1<<17)
	n, _ := syscall.Klogctl(readAll, buffer)
	return fmt.Appendf(buffer[:max(n, 0)], "taint flags: %#x\n", taint)
}
