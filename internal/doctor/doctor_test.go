package doctor

import (
	"strings"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/testing/simtest"
)

func examine(t *testing.T, config sim.Config, prepare func(*sim.Kernel)) Findings {
	kernel, _ := simtest.Use(t, &config)
	if prepare != nil {
		prepare(kernel)
	}
	findings := Examine()
	for _, f := range findings {
		if (f.Status == OK) != (f.Cure == "") {
			t.Errorf("%+v: a cure belongs to exactly the findings that are not ok", f)
		}
	}
	return findings
}

func devices(configs ...sim.DeviceConfig) sim.Config { return sim.Config{Devices: configs} }

func TestFindings(t *testing.T) {
	down := func(k *sim.Kernel) { k.SetLink("mlx5_0", false) }
	for name, test := range map[string]struct {
		config       sim.Config
		prepare      func(*sim.Kernel)
		status       Status
		detail, cure string
	}{
		"RoCE":             {status: OK, detail: "192.0.2.1 ("},
		"InfiniBand":       {config: devices(sim.DeviceConfig{InfiniBand: true}), status: OK, detail: "InfiniBand, LID"},
		"namespace mode":   {status: OK, detail: "shared mode"},
		"8 MiB":            {config: sim.Config{LockLimit: 8 << 20}, status: OK, detail: "8 MiB"},
		"2 MiB":            {config: sim.Config{LockLimit: 2 << 20}, status: Warning, detail: "2 MiB", cure: "LimitMEMLOCK"},
		"64 KiB":           {config: sim.Config{LockLimit: 64 << 10}, status: Problem, detail: "64 KiB", cure: "setcap cap_ipc_lock"},
		"small MTU":        {status: Warning, detail: "1024", cure: "mtu 4200"},
		"no subsystem":     {config: sim.Config{NoRDMA: true}, status: Problem, detail: "no RDMA support", cure: "linux-modules-extra"},
		"no device":        {prepare: func(k *sim.Kernel) { k.RemoveDevice("mlx5_0") }, status: Problem, detail: "no RDMA device", cure: "rxe add"},
		"no rdma_ucm":      {config: sim.Config{CMError: syscall.ENOENT}, status: Problem, detail: "plain verbs work", cure: "modprobe rdma_ucm"},
		"rdma_cm denied":   {config: sim.Config{CMError: syscall.EACCES}, status: Problem, detail: "rdma_cm", cure: "chmod 666"},
		"node missing":     {config: devices(sim.DeviceConfig{OpenError: syscall.ENOENT}), status: Problem, detail: "uverbs0 is missing", cure: "mknod"},
		"node denied":      {config: devices(sim.DeviceConfig{OpenError: syscall.EACCES}), status: Problem, detail: "may not read", cure: "chmod 666"},
		"device cgroup":    {config: devices(sim.DeviceConfig{OpenError: syscall.EPERM}), status: Problem, detail: "cgroup", cure: "device plugin"},
		"one of two given": {config: devices(sim.DeviceConfig{OpenError: syscall.EPERM}, sim.DeviceConfig{}), status: Warning, detail: "cgroup", cure: "uverbs0"},
		"other driver":     {config: devices(sim.DeviceConfig{DriverID: abi.RDMA_DRIVER_EFA}), status: Problem, detail: "efa", cure: "rxe add"},
		"other ABI":        {config: devices(sim.DeviceConfig{ABI: 6}), status: Problem, detail: "ABI version 6, and Verbena knows 1", cure: "rxe add"},
		"link down":        {prepare: down, status: Problem, detail: "down", cure: "ip link set"},
		"no IPoIB address": {config: devices(sim.DeviceConfig{InfiniBand: true, NoAddresses: true}), status: Problem, detail: "no IPoIB address", cure: "ib_ipoib"},
		"no address":       {config: devices(sim.DeviceConfig{NoAddresses: true}), status: Problem, detail: "no IP address", cure: "ip address add"},
		"no RoCE":          {config: devices(sim.DeviceConfig{NoRoCE: true}), status: Problem, detail: "RoCE is turned off", cure: "enable_roce"},
		"no fabric":        {config: devices(sim.DeviceConfig{InfiniBand: true}), prepare: down, status: Problem, detail: "down", cure: "opensm"},
	} {
		t.Run(name, func(t *testing.T) {
			findings := examine(t, test.config, test.prepare)
			if healthy(findings) == (test.status == Problem) {
				t.Errorf("the verdict is wrong: %+v", findings)
			}
			for _, f := range findings {
				if f.Status == test.status && strings.Contains(f.Detail, test.detail) && strings.Contains(f.Cure, test.cure) {
					return
				}
			}
			t.Errorf("no %s has %q and %q: %+v", test.status, test.detail, test.cure, findings)
		})
	}
}

func TestNamesAreQuotedForTheShell(t *testing.T) {
	for name, want := range map[string]string{"eth0.100": "eth0.100", "a;b": "'a;b'", "a'$(b)c": `'a'\''$(b)c'`} {
		if got := shellWord(name); got != want {
			t.Errorf("%s became %s", name, got)
		}
	}
}
