package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"
)

// runLimit ends a program that spins for a peer which has gone.
const runLimit = time.Minute

// command is a program and its arguments, which hold no spaces.
func command(ctx context.Context, program, format string, args ...any) *exec.Cmd {
	return exec.CommandContext(ctx, program, strings.Fields(fmt.Sprintf(format, args...))...)
}

// output runs a program to its end.
func output(program, format string, args ...any) ([]byte, error) {
	ctx, cancel := context.WithTimeout(context.Background(), runLimit)
	defer cancel()
	cmd := command(ctx, program, format, args...)
	var complaints bytes.Buffer
	cmd.Stderr = &complaints
	printed, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%v: %w\n%s%s", cmd, err, printed, &complaints)
	}
	return printed, nil
}

// daemon is a server in a process of its own.
type daemon struct {
	cmd     *exec.Cmd
	address string
}

// startDaemon runs a server of ours, and waits until it says where it listens.
func startDaemon(program, format string, args ...any) (*daemon, error) {
	d := &daemon{cmd: command(context.Background(), program, format, args...)}
	d.cmd.Stderr = os.Stderr
	stdout, err := d.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := d.cmd.Start(); err != nil {
		return nil, err
	}
	if _, err := fmt.Fscanf(bufio.NewReader(stdout), "listening on %s", &d.address); err != nil {
		d.stop()
		return nil, fmt.Errorf("%v does not listen: %w", d.cmd, err)
	}
	return d, nil
}

func (d *daemon) stop() {
	_ = d.cmd.Process.Kill()
	_ = d.cmd.Wait()
}

func startRpcpingServer() (*daemon, error) {
	return startDaemon(programs.rpcping, "serve rdma %s:0", guestHost)
}

// rpcping measures one key of rpcping's report.
func rpcping(key, format string, args ...any) measurement {
	return rpcpingWith("", key, format, args...)
}

// rpcpingWith adds NAME=VALUE to the environment.
func rpcpingWith(setting, key, format string, args ...any) measurement {
	return func() (float64, error) {
		printed, err := output("env", "%s %s --json %s", setting, programs.rpcping, fmt.Sprintf(format, args...))
		if err != nil {
			return 0, err
		}
		var report map[string]any
		err = json.Unmarshal(printed, &report)
		figure, found := report[key].(float64)
		if !found {
			return 0, errors.Join(err, fmt.Errorf("rpcping's report has no %s", key))
		}
		return figure, nil
	}
}

// baseline measures "p50_us" or "p99_us" of the C client's NULL calls.
func baseline(key, address, waiting string) measurement {
	return baselineOf(key, address, fmt.Sprintf("null %d %s", roundTrips, waiting))
}

func baselineOf(key, address, work string) measurement {
	return func() (figure float64, err error) {
		printed, err := output(programs.baseline, "%s %s", strings.Replace(address, ":", " ", 1), work)
		if err != nil {
			return 0, err
		}
		_, rest, _ := strings.Cut(string(printed), key)
		_, err = fmt.Sscan(rest, &figure)
		return figure, err
	}
}

// wholeProcess measures the milliseconds from a program's start to its end.
func wholeProcess(program, format string, args ...any) measurement {
	return func() (float64, error) {
		start := time.Now()
		_, err := output(program, format, args...)
		return time.Since(start).Seconds() * 1e3, err
	}
}
